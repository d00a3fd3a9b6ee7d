"""The benchmarks' peers compute what we compute, and the GPU command works before a GPU is here."""

import subprocess
import sys

import pytest
import torch

from benchmarks import plain, vgllm
from benchmarks.peers import Ask, Chat, Command, Request
from benchmarks.soak import Soak
from merge3d.merge.methods import decide
from merge3d.options import Options
from tests.library.test_methods import random_signals
from tests.support.kit import CASES, KIT, error, pixels_of
from tests.support.samples import unseen_files

WITHOUT_SERVER_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["vllm", "openai", "av", "pillow_heif", "blake3", "pydantic"]))
sys.argv[1:] = ["--repeats", "1", "--frames", "1"]
runpy.run_module("benchmarks.vgllm", run_name="__main__")
"""


@torch.inference_mode()
def test_the_plain_encoders_equal_the_authors(tiny_encoder):
    scene = tiny_encoder.read([KIT / frame for frame in CASES["a"]["frames"]])
    peer = plain.PlainEncoders(*vgllm.load("tiny", torch.device("cpu"), torch.float32))
    assert error("a", "fused", peer(pixels_of(scene))[0]) < 2e-4


def test_the_literal_merge_equals_ours():
    signals = random_signals(200, 0, dtype=torch.float32)
    ours = decide(signals, Options(retention=0.1)).apply(signals.fused)
    torch.testing.assert_close(plain.merge(signals, 20), ours)


def test_the_gpu_command_runs_at_tiny_size():
    command = [sys.executable, "-c", WITHOUT_SERVER_PACKAGES]
    done = subprocess.run(command, cwd=KIT.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for row in ("| e |", "| literal pseudo-code |", "| plain eager specification |"):
        assert row in done.stdout


@pytest.mark.parametrize("way", [Chat, Ask, Command])
def test_each_timed_interface_sends_its_options(tiny, way, monkeypatch):
    monkeypatch.setenv("MERGE3D_API_KEY", tiny.key)
    before = tiny.metrics()["merge3d_visual_tokens_after_total"]
    timing = way(tiny, retention=0.5)(Request(unseen_files("PNG", 2, (518, 56)), tokens=3))
    assert 0 < timing.first_token <= timing.total
    assert tiny.metrics()["merge3d_visual_tokens_after_total"] - before == 36


def test_a_short_soak(tiny):
    outcomes = set(map(Soak(tiny, scenes=4).request, range(30)))
    assert outcomes == {"abandoned", "bad request refused", "answer equal to its lone run"}
