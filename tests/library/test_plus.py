"""merge3d-plus."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from merge3d.layers import similarity
from merge3d.layers.clusters import agglomerate
from merge3d.merge.methods import decide, merge3d
from merge3d.merge.plus import cover
from merge3d.merge.signals import Signals
from merge3d.options import Options
from tests.library.test_methods import random_signals
from tests.support import naive


def objects(count, views, noise=0.05):
    """Each of `count` objects, seen `views` times. The first object draws all the attention."""
    generator = torch.Generator().manual_seed(0)
    which = torch.arange(count).repeat(views)[torch.randperm(count * views, generator=generator)]

    def seen():
        looks = torch.randn(count, 64, generator=generator)[which]
        return looks + noise * torch.randn(looks.shape, generator=generator)

    return which, Signals(seen(), 1 + 3.0 * (which == 0), seen(), seen(), None, seen())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(
    total=st.integers(2, 90),
    percent=st.integers(1, 99),
    seed=st.integers(0, 99),
    ties=st.booleans(),
)
@example(total=40, percent=1, seed=0, ties=True)
def test_exactly_k_tokens_and_none_dropped(dtype, total, percent, seed, ties):
    signals, count = random_signals(total, seed, ties, dtype), max(1, total * percent // 100)
    plan = cover(signals, count)
    assert plan.kept.tolist() == sorted(set(plan.kept.tolist()))
    assert plan.assignment[plan.kept].tolist() == list(range(count))
    assert set(plan.assignment.tolist()) == set(range(count))
    merged = plan.apply(signals.fused)
    assert (merged.shape, merged.dtype) == ((count, 7), dtype) and merged.isfinite().all()


def test_a_blank_scene_stays_blank():
    signals = Signals(*(torch.ones_like(x) for x in list(vars(random_signals(50, 0)).values())[:6]))
    torch.testing.assert_close(cover(signals, 5).apply(signals.fused), signals.fused[:5])


def test_every_object_keeps_a_token_where_top_k_keeps_one_object():
    which, signals = objects(count=8, views=24)
    plan = cover(signals, 16)
    assert torch.equal(which[plan.kept][plan.assignment], which)
    assert set(which[merge3d(signals, 16).kept].tolist()) == {0}


def test_geometry_separates_things_that_look_alike():
    which, signals = objects(count=4, views=20)
    looks = torch.randn(80, 64, generator=torch.Generator().manual_seed(1))
    plan = cover(replace(signals, fused=looks), 12)
    assert torch.equal(which[plan.kept][plan.assignment], which)


@pytest.mark.parametrize("width", [64, 1100])
def test_the_tuned_method_groups_by_meaning_where_plus_groups_by_place(width):
    signals = random_signals(300, 0, dtype=torch.float32)
    few = torch.randn(300, 6, generator=torch.Generator().manual_seed(1))
    signals = replace(signals, fused=few.repeat(1, width)[:, :width])

    def distance(method, features):
        plan = decide(signals, Options(retention=0.1, method=method))
        return (features - features[plan.kept][plan.assignment]).norm(dim=1).mean()

    assert distance("merge3d-tuned", few) < distance("merge3d-plus", few)
    places = signals.features_3d
    assert distance("merge3d-plus", places) < distance("merge3d-tuned", places)


def test_a_token_alone_in_its_group_is_unchanged():
    signals = random_signals(30, 0, dtype=torch.float32)
    plan = cover(signals, 25)
    alone = plan.assignment.bincount() == 1
    assert alone.sum() >= 20
    torch.testing.assert_close(plan.apply(signals.fused)[alone], signals.fused[plan.kept][alone])


def test_the_block_size_changes_nothing():
    signals = random_signals(200, 0, dtype=torch.float32)
    with patch.object(similarity, "BLOCK_BYTES", 2000):
        small = cover(signals, 20)
    assert torch.equal(small.assignment, cover(signals, 20).assignment)


def test_centres_are_the_weighted_means_of_their_points():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 70, 5, generator=generator), torch.rand(2, 70, generator=generator)
    cluster, centres = agglomerate(x, weight, 9)
    members = (cluster[:, None] == torch.arange(9)[:, None]) * weight[:, None]
    torch.testing.assert_close(centres, members @ x / members.sum(-1, keepdim=True))


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(("total", "count"), [(60, 18), (61, 6), (40, 39), (30, 2)])
def test_it_equals_a_naive_reference(total, count, measured):
    def sketch(width):
        return torch.randn(256, width, generator=torch.Generator().manual_seed(0)).double().numpy()

    fused, guide, places = torch.randn(
        total, 23, generator=torch.Generator().manual_seed(count)
    ).split([12, 8, 3], 1)
    signals = Signals(fused, fused[:, 0], fused, guide, None, guide, places if measured else None)
    plan = decide(signals, Options(retention=(count + 0.5) / total))
    given = [x.double().numpy() for x in (fused, guide, places)]
    kept, assignment, rows = naive.plus(*given[:2], count, sketch, given[2] if measured else None)
    assert (plan.kept.tolist(), plan.assignment.tolist()) == (kept, assignment)
    torch.testing.assert_close(plan.apply(fused), torch.tensor(rows).float(), atol=1e-4, rtol=0)
