"""The benchmarks' peers compute what we compute, and the GPU command works before a GPU is here."""

import subprocess
import sys

import pytest
import torch

from benchmarks import plain, vgllm
from benchmarks.gpu_check import main as run_gpu_check
from benchmarks.interfaces import Ask, Chat, Client, Command, Request
from benchmarks.soak import Soak
from merge3d.merge.methods import decide
from merge3d.options import Options
from tests.library.test_methods import random_signals
from tests.support.kit import CASES, KIT, error, pixels_of
from tests.support.samples import unseen_files

WITHOUT_SERVER_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["vllm", "openai", "av", "pillow_heif", "blake3", "pydantic"]))
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


@torch.inference_mode()
def test_the_plain_encoders_equal_the_authors(tiny_encoder):
    scene = tiny_encoder.read([KIT / frame for frame in CASES["a"]["frames"]])
    peer = plain.PlainEncoders(*vgllm.load("tiny", torch.device("cpu"), torch.float32))
    assert error("a", "fused", peer(pixels_of(scene))[0]) < 2e-4


def test_the_literal_merge_equals_ours():
    signals = random_signals(200, 0, dtype=torch.float32)
    ours = decide(signals, Options(retention=0.1, method="merge3d")).apply(signals.fused)
    torch.testing.assert_close(plain.merge(signals, 20), ours)


def gpu_check(command, folder):
    flags = ["--size", "tiny", "--repeats", "1", "--frames", "1", "--max-frames", "2"]
    command = [sys.executable, *command, *flags, "--out", folder / "report.md"]
    done = subprocess.run(command, cwd=KIT.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return (folder / "report.md").read_text()


@pytest.mark.heavy
def test_without_vllm_the_gpu_check_does_the_librarys_part(tmp_path):
    report = gpu_check(["-c", WITHOUT_SERVER_PACKAGES], tmp_path)
    for row in (
        "| e |",
        "| literal pseudo-code |",
        "| plain eager specification |",
        "largest scene",
    ):
        assert row in report
    assert "vLLM is not installed" in report and "All checks passed" in report


def test_a_pattern_that_picks_no_check_fails(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--only", "typo", "--out", str(tmp_path / "r")])
    with pytest.raises(SystemExit, match="2"):
        run_gpu_check()
    assert "matches none of" in capsys.readouterr().err


@pytest.mark.slow
def test_the_whole_gpu_check(tmp_path):
    report = gpu_check(["-m", "benchmarks.gpu_check"], tmp_path)
    assert "| compiled |" in report and "| follow-up |" in report and "All checks passed" in report


@pytest.mark.parametrize("way", [Chat, Ask, Client, Command])
def test_each_timed_interface_sends_its_options(tiny, way, monkeypatch):
    monkeypatch.setenv("MERGE3D_API_KEY", tiny.key)
    before = tiny.metrics()["merge3d_visual_tokens_after_total"]
    timing = way(tiny, retention=0.5)(Request(unseen_files("PNG", 2, (518, 56)), tokens=3))
    assert 0 < timing.first_token <= timing.total
    assert tiny.metrics()["merge3d_visual_tokens_after_total"] - before == 36


def test_a_short_soak(tiny):
    outcomes = set(map(Soak(tiny, scenes=4).request, range(30)))
    assert outcomes >= {"abandoned", "bad request refused", "answer equal to its lone run"}
    assert not [outcome for outcome in outcomes if outcome.startswith("FAULT")]
