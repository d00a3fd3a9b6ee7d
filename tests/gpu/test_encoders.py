"""The encoders' GPU path, as far as a CPU can show it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F

from benchmarks import launches
from merge3d.encoder import Encoder
from merge3d.layers.attention import biased_by_a_channel
from merge3d.merge.methods import decide
from merge3d.options import METHODS, Options
from merge3d.warmup import warm_up
from tests.library.test_methods import random_signals
from tests.support.calls import A, B, C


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
