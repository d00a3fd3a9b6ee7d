"""Caching, and merging inside the encoders."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from merge3d.encoder import Encoder
from merge3d.layers.later import now
from merge3d.layers.patches import PatchGroups
from merge3d.layers.steps import finish
from merge3d.options import Options
from tests.support.calls import A, B, C, Tally, picture
from tests.support.kit import pixels_of


@pytest.fixture
def encoder(tiny_encoder):
    return Encoder(tiny_encoder.backbone, report=Tally())


def counts(encoder):
    totals = encoder.report
    return totals["frames_encoded"], totals["scenes_encoded"]


def test_another_ratio_or_method_runs_no_encoder(encoder):
    encoder([A, B])
    for method in ("merge3d", "visionzip-2d", "randomzip", "merge3d-plus"):
        encoder([A, B], retention=0.2, method=method)
    assert counts(encoder) == (2, 1)


def test_3d_scores_are_computed_on_demand_and_once(encoder):
    assert encoder.signals(encoder.read([A, B]), Options(retention=0.2)).score_3d is None
    for retention in (0.2, 0.1):
        encoder([A, B], retention=retention, method="visionzip-3d")
    assert counts(encoder) == (2, 2)


def test_a_sliding_window_encodes_only_the_new_frame(encoder):
    encoder([A, B])
    slid = encoder([B, C], retention=0.3)
    assert counts(encoder) == (3, 2)
    assert torch.equal(slid.tokens, Encoder(encoder.backbone, 0)([B, C], retention=0.3).tokens)


def test_the_cache_keeps_to_its_cap(tiny_encoder):
    encoder = Encoder(tiny_encoder.backbone, 3_000_000, Tally())
    for frames in ([A], [B], [C], [A, B, C]):
        encoder(frames)
        assert 0 < encoder.pipeline.cache.nbytes <= 3_000_000
    assert counts(encoder)[0] > 3


def test_encoder_retention_is_part_of_the_key(encoder):
    frames = [A, B, C, A]
    exact, coarse = encoder(frames).tokens, encoder(frames, encoder_retention=0.4).tokens
    assert counts(encoder)[1] == 2
    assert torch.equal(encoder(frames).tokens, exact)
    fine = encoder(frames, encoder_retention=0.99).tokens
    assert 0 < (fine - exact).norm() < (coarse - exact).norm() / 2


def test_frames_in_a_batch_do_not_affect_each_other(encoder):
    """A GPU encodes several frames at once."""
    pixels, backbone = pixels_of(encoder.read([A, B])), encoder.backbone
    with torch.inference_mode():
        for retention in (1, 0.5):
            both, one = (finish(backbone.see(x, retention)) for x in (pixels, pixels[1:]))
            for batched, alone in zip(map(now, both), map(now, one), strict=True):
                torch.testing.assert_close(batched[1:], alone, atol=1e-4, rtol=0)
            both, one = (
                finish(backbone.geometry.embed(x, (8, 8), retention)) for x in (pixels, pixels[1:])
            )
            torch.testing.assert_close(both[1:], one, atol=1e-4, rtol=0)


def test_patch_groups_at_1_do_nothing():
    x, y = torch.randn(2, 2, 30, 8)
    groups = PatchGroups(x, 1, special=5)
    assert groups.size is None
    assert groups.pool(x) is x
    assert groups.restore(x, x, y) is y


@given(patches=st.integers(2, 80), percent=st.integers(1, 99), special=st.sampled_from([0, 1, 5]))
def test_patch_groups_are_a_partition(patches, percent, special):
    x = torch.randn(2, special + patches, 8, generator=torch.Generator().manual_seed(patches))
    groups = PatchGroups(x, percent / 100, special)
    count = special + max(1, patches * percent // 100)
    member = groups.spread(torch.arange(count).expand(2, -1))
    for frame in range(2):
        means = torch.stack([x[frame, member[frame] == i].mean(0) for i in range(count)])
        torch.testing.assert_close(groups.pool(x)[frame], means)
        assert member[frame].bincount().tolist() == groups.size[frame].tolist()
    assert (groups.size[:, :special] == 1).all()
    torch.testing.assert_close(groups.restore(x, groups.pool(x), groups.pool(x) + 1), x + 1)
    assert torch.equal(groups.typical(member), torch.arange(count).expand(2, -1))


def test_groups_of_groups_count_every_patch():
    x = torch.randn(2, 41, 8, generator=torch.Generator().manual_seed(0))
    fine = PatchGroups(x, 0.5, special=1)
    coarse = PatchGroups(fine.pool(x), 0.5, special=1, size=fine.size)
    assert coarse.size.sum(1).tolist() == [41, 41]
    weighted = coarse.pool(fine.pool(x)) * coarse.size[..., None]
    torch.testing.assert_close(weighted.sum(1), x.sum(1))


def test_equal_patches_are_grouped_first():
    x = torch.randn(1, 20, 16, generator=torch.Generator().manual_seed(0)).repeat_interleave(2, 1)
    groups = PatchGroups(x, 0.75)
    torch.testing.assert_close(groups.spread(groups.pool(x)), x)


def test_scores_wait_until_a_merge_reads_them_and_then_free_their_room(tiny_encoder):
    encoder, layout = Encoder(tiny_encoder.backbone), tiny_encoder.backbone.layout
    scene = layout.scene([layout.prepare(picture(seed, (518, 56))) for seed in range(2)])
    signals = finish(encoder.pipeline.encode(encoder.start(scene, Options())))
    waiting = encoder.pipeline.cache.nbytes
    while encoder.pipeline.frames.score_one():
        pass
    assert encoder.pipeline.cache.nbytes < waiting
    at_once = Encoder(tiny_encoder.backbone, 0).signals(scene, Options())
    assert torch.equal(now(signals.score_2d), at_once.score_2d)
