"""The merger, its file and its training, on small models. The benchmarks measure its gain."""

import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from merge3d.encoder import Encoder, Merged
from merge3d.errors import CheckpointError, InputError
from merge3d.layers.weights import fingerprint, read_checkpoint
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.tuned import Merger
from merge3d.options import Options
from merge3d.tune.footage import clips_of
from merge3d.tune.language_model import LanguageModel
from merge3d.tune.training import Trainer
from tests.support import captures
from tests.support.calls import A, B, picture
from tests.support.kit import CASES, KIT, expected
from tests.support.qwen import write_qwen
from tests.support.samples import video
from tests.support.servers import MERGE3D

STORED = Path(__file__).parents[1] / "stored"
MERGER = STORED / "merger-1.safetensors"  # for tiny VG-LLM, with random values
CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "frames here").mkdir()
    for seed in range(12):
        (view := picture(0, (259, 28))).putpixel((seed, 9), 0)
        view.save(tmp_path / f"frames here/{seed}.png")
    return tmp_path / "frames here"


def test_format_1_gives_the_tokens_that_it_gave(tiny_path):
    encoder = Encoder.load(str(tiny_path), "cpu", merger=MERGER)
    wanted = load_file(STORED / "merger-1-tokens.safetensors")["tokens"]
    options = Options(retention=0.02)  # the groups are the method's, and no part of the file
    signals = encoder.signals(encoder.read([A, B]), options)
    ours = encoder.merger(signals, decide(signals, options))
    torch.testing.assert_close(ours, wanted, atol=2e-3, rtol=0)
    for options, changed in ({}, False), ({"encoder_retention": 0.5}, True):
        ours, plain = (
            encoder([A] * 4, **options, **own) for own in ({}, {"method": "merge3d-plus"})
        )
        assert torch.equal(ours.tokens, plain.tokens) != changed


def test_untrained_it_blends_as_merge3d_plus_does(tiny_encoder):
    whole = tiny_encoder([A, B]).tokens
    encoder = Encoder(tiny_encoder.backbone, merger=Merger(whole.shape[1], "", ""))
    merged = encoder([A, B], retention=0.1)
    torch.testing.assert_close(merged.tokens, merged.plan.apply(whole))
    with pytest.raises(InputError, match="needs a merger"):
        tiny_encoder(A, method="merge3d-tuned")


def test_another_model_or_format_is_refused(tiny_path, tmp_path):
    tensors = read_checkpoint(str(tiny_path))
    tuned = tensors | {"model.norm.weight": tensors["model.norm.weight"] + 0.01}
    with pytest.raises(CheckpointError, match="another model, tiny-v2"):
        Merger.load(MERGER, fingerprint(tuned))
    with safe_open(MERGER, "pt") as file:
        save_file(load_file(MERGER), tmp_path / "later", file.metadata() | {"merge3d_format": "2"})
    (tmp_path / "cut").write_bytes(MERGER.read_bytes()[:-9])
    for name, reason in ("later", "later release"), ("cut", "not a whole"):
        with pytest.raises(CheckpointError, match=reason):
            Merger.load(tmp_path / name, fingerprint(tensors))


def test_the_teacher_answers_as_the_authors_model_does(tiny_encoder, tiny_path):
    language, frames = (
        LanguageModel(str(tiny_path), tiny_encoder.backbone.layout, CPU),
        CASES["a"]["frames"],
    )
    whole = tiny_encoder([KIT / frame for frame in frames])
    grids = tiny_encoder.read([KIT / frame for frame in frames]).grids
    lesson = language.lesson(grids, whole, ["Another?", CASES["a"]["question"]], 8)
    assert lesson.answers[1] == expected("a")["greedy_tokens"].tolist()
    assert max(language.losses(lesson.some([1]), Merged(whole.tokens, Plan.identity(756)))) < 1e-6


@pytest.mark.parametrize("kind", ["vgllm", "qwen3_vl", "qwen2_5_vl"])
@pytest.mark.heavy
def test_training_lowers_the_loss(tiny_path, tmp_path, kind):
    model = str(tiny_path if kind == "vgllm" else write_qwen(tmp_path, kind))
    encoder = Encoder.load(model, "cpu", frame_tokens=40)
    language = LanguageModel(model, encoder.backbone.layout, CPU)
    trainer = Trainer(encoder, language, Merger(language.width, "", ""))
    example = trainer.example(encoder.read(A), fast=True)
    before = trainer.check([example])
    for step in range(30):
        trainer.step(example, step / 30)
    assert sum(trainer.check([example])) < 0.9 * sum(before)


def test_scenes_come_from_folders_captures_and_videos(tiny_encoder, folder):
    captures.tum(folder / "robot", captures.views())
    (folder / "walk.mp4").write_bytes(video([picture(seed, (64, 32)) for seed in range(32)]))
    training, held = clips_of(folder, tiny_encoder, 4)
    seen, unseen = ([clip() for clip in clips] for clips in (training, held))
    assert (len(seen), len(unseen), sum(scene.points is not None for scene in seen)) == (10, 2, 1)
    assert not {d for s in seen for d in s.digests} & {d for s in unseen for d in s.digests}


@pytest.mark.heavy
def test_the_command_keeps_its_best_when_interrupted(tiny_path, folder):
    out = folder.with_name("merger.safetensors")
    command = [MERGE3D, "tune", folder, "--out", out, "--model", tiny_path, "--frames", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        assert any("step 75" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        printed, errors = process.communicate()
    rows = [line.split("|")[3:5] for line in printed.splitlines() if line.startswith("| 0.")]
    helped = sum(float(after) / float(before) for before, after in rows) < 3
    assert len(rows) == 3 and helped and process.returncode == 0, printed + errors[-500:]
    assert Encoder.load(str(tiny_path), "cpu", merger=out).merger.model == str(tiny_path)


@pytest.mark.heavy
def test_nothing_is_written_if_nothing_is_gained(tiny_path, folder):
    out = folder.with_name("merger.safetensors")
    out.write_bytes(b"an earlier one")
    command = [MERGE3D, "tune", folder, "--out", out, "--model", tiny_path, "--minutes", "1e-5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "nothing was written" in done.stderr
    assert out.read_bytes() == b"an earlier one"
