"""The encoders' GPU path, as far as a CPU can show it."""

from copy import copy
from itertools import product

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F
from transformers import AutoConfig

from benchmarks import launches
from merge3d.backbones import family_of
from merge3d.backbones.backbone import Backbone
from merge3d.encoder import Encoder
from merge3d.layers.attention import biased_by_a_channel
from merge3d.layers.graphs import CudaRecorder, Replayed
from merge3d.layers.later import now
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, read_checkpoint
from merge3d.merge.methods import decide
from merge3d.options import METHODS, Options
from merge3d.warmup import warm_up
from tests.library.test_methods import random_signals
from tests.support.calls import A, B, C, picture
from tests.support.qwen import write_qwen


def test_a_channel_weighs_groups_as_a_mask_does():
    q, k, v = torch.randn(3, 2, 4, 50, 64, generator=torch.Generator().manual_seed(0))
    bias = torch.arange(1.0, 101).log().view(2, 1, 1, 50)
    wanted = F.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(biased_by_a_channel(q, k, v, bias), wanted)


def test_the_count_sees_waits_and_masks():
    x = torch.empty(1, 1, 4, 8, device="meta")
    assert launches.count(lambda: torch.ones(3).to("meta"))["waits"] == 1
    assert launches.count(lambda: x[torch.tensor([0])])["waits"] == 1
    masked = launches.count(lambda: F.scaled_dot_product_attention(x, x, x, x[..., :4]))
    assert masked["masked attentions"] == masked["operators"] == 1


@pytest.mark.heavy
def test_no_encoder_waits_for_the_gpu_or_masks_its_attention():
    for backbone in launches.backbones().values():
        for share in (1, 0.375):
            counts = launches.count(lambda: launches.encode(backbone, 2, share))  # noqa: B023
            assert counts["attentions"] >= 24
            assert counts["waits"] == counts["masked attentions"] == 0


def repeating(work):
    """As a CUDA graph does, it writes each result over the last one."""
    outputs = work()
    return lambda: [old.copy_(new) for old, new in zip(outputs, work(), strict=True)]


def test_a_pass_is_replayed_from_its_third_use_and_no_result_is_overwritten(tiny_encoder):
    backbone, replays = copy(tiny_encoder.backbone), []

    def record(work):
        replay = repeating(lambda: list(map(now, work())))
        return lambda: replays.append(1) or replay()

    backbone.embed = Replayed(backbone.embed, record)
    backbone.see = Replayed(lambda *given: scored(tiny_encoder.backbone.see(*given)), record)
    scene = backbone.layout.scene(
        [backbone.layout.prepare(picture(i, (518, 56))) for i in range(5)]
    )
    wanted, got = (e.signals(scene, Options()) for e in (tiny_encoder, Encoder(backbone)))
    assert torch.equal(got.fused, wanted.fused) and torch.equal(got.score_2d, wanted.score_2d)
    assert len(replays) == 2 * (1 + 3)  # each pass's check, and its last three frames


def scored(steps):
    return list(map(now, (yield from steps)))


def test_a_graph_that_ignores_its_input_is_not_used(caplog):
    def double(pixels):
        yield
        return [2 * pixels]

    def frozen(work):
        outputs = work()
        return lambda: outputs

    replayed = Replayed(double, frozen)
    assert [finish(replayed(torch.tensor([n])))[0].item() for n in (1, 2, 3)] == [2, 4, 6]
    assert caplog.text.count("no CUDA graph") == 1


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_a_pass_could_be_recorded(tmp_path, kind):
    """From its second use on, it takes nothing from the host and never waits for the device."""
    config = AutoConfig.from_pretrained(write_qwen(tmp_path, kind))
    weights = Weights(read_checkpoint(str(tmp_path)), launches.META, torch.bfloat16)
    backbone = Backbone(family_of(config), config, weights)
    for channels, share, run in product((3, 6), (1, 0.375), (backbone.see, backbone.embed)):
        pixels = torch.empty(2, channels, 224, 448, dtype=torch.uint8, device="meta")
        finish(run(pixels, share))
        assert launches.count(lambda: finish(run(pixels, share)))["uploads"] == 0  # noqa: B023


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_real_graphs_and_streams_give_the_plain_tokens(tmp_path, caplog):
    plain, replayed = (Encoder.load(str(write_qwen(tmp_path, "qwen3_vl"))) for _ in range(2))
    replayed.backbone.use_graphs(CudaRecorder)
    layout, options = plain.backbone.layout, Options(retention=0.5)
    for first in range(0, 16, 4):
        scene = layout.scene([layout.prepare(picture(first + i, (320, 256))) for i in range(4)])
        wanted, got = (each.signals(scene, options) for each in (plain, replayed))
        torch.testing.assert_close(got.fused, wanted.fused)
        torch.testing.assert_close(got.features_3d, wanted.features_3d)
    assert "no CUDA graph" not in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_no_merge_waits_for_the_gpu(method):
    signals = random_signals(200, 0, dtype=torch.float32).to("meta")
    options = Options(method=method, retention=0.2)
    counts = launches.count(lambda: decide(signals, options).apply(signals.fused))
    assert counts["operators"] > 0 == counts["waits"]


@pytest.mark.parametrize("backend", ["counted", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_compiled_encoders_give_the_same_tokens_and_never_compile_again(
    tiny_path, backend, monkeypatch
):
    monkeypatch.setattr("merge3d.layers.linear._on_onednn", lambda x: False)  # as on a GPU
    eager, compiled = (Encoder.load(str(tiny_path)) for _ in range(2))
    eager.backbone.batch = compiled.backbone.batch = 16
    torch._dynamo.reset()
    counter = CompileCounter()
    compiled.backbone.compile(counter if backend == "counted" else backend)
    warm_up(compiled.backbone, 4)
    rehearsed = counter.frame_count
    for frames in ([A], [A, B, C]):
        torch.testing.assert_close(compiled(frames).tokens, eager(frames).tokens, atol=2e-3, rtol=0)
        compiled(frames, encoder_retention=0.4)
    assert counter.frame_count == rehearsed <= 2
    assert rehearsed or backend == "inductor"
