from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from merge3d.layers import similarity
from merge3d.layers.attention import Attention, received
from merge3d.layers.groups import kept_count
from merge3d.merge import methods
from merge3d.merge.signals import Signals
from merge3d.options import METHODS, Options
from tests.support import naive


def random_signals(total, seed, ties=False, dtype=torch.float64):
    """With `ties`, scores repeat and vectors lie on a few axes, so that cosines are exact."""
    generator = torch.Generator().manual_seed(seed)

    def vectors(width):
        if ties:
            return torch.eye(width, dtype=dtype)[torch.randint(3, (total,), generator=generator)]
        return torch.randn(total, width, generator=generator, dtype=dtype)

    def scores():
        values = torch.rand(total, generator=generator, dtype=dtype)
        return (values * 3).ceil() if ties else values

    fused = torch.randn(total, 7, generator=generator, dtype=dtype)
    return Signals(fused, scores(), vectors(5), vectors(6), scores(), vectors(4))


def by_the_paper(method, signals, count, seed):
    fused, score_2d, key_2d, features_3d, score_3d, key_3d = (
        x.double().numpy() for x in vars(signals).values() if x is not None
    )
    if method == "merge3d":
        return naive.merge3d(fused, score_2d, key_2d, features_3d, count)
    if method == "visionzip-2d":
        return naive.visionzip(fused, score_2d, key_2d, count)
    if method == "visionzip-3d":
        return naive.visionzip(fused, score_3d, key_3d, count)
    order = torch.randperm(len(fused), generator=torch.Generator().manual_seed(seed)).tolist()
    return naive.randomzip(fused, key_2d, count, order)


@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(
    total=st.integers(1, 70),
    percent=st.integers(1, 100),
    seed=st.integers(0, 10**6),
    ties=st.booleans(),
    small_blocks=st.booleans(),
)
@example(total=40, percent=1, seed=0, ties=False, small_blocks=False)  # K = 1
@example(total=40, percent=100, seed=0, ties=False, small_blocks=False)  # K = N
@example(total=40, percent=98, seed=0, ties=False, small_blocks=False)  # all groups but one empty
@example(total=64, percent=50, seed=1, ties=True, small_blocks=True)
def test_equals_the_paper(method, dtype, total, percent, seed, ties, small_blocks):
    signals = random_signals(total, seed, ties, dtype)
    block, held = (256, 600) if small_blocks else (similarity.BLOCK_BYTES, methods.HELD_BYTES)
    with patch.object(similarity, "BLOCK_BYTES", block), patch.object(methods, "HELD_BYTES", held):
        plan = methods.decide(signals, Options(retention=percent / 100, method=method, seed=seed))
    kept, assignment, merged = by_the_paper(method, signals, max(1, total * percent // 100), seed)
    assert plan.kept.tolist() == kept
    assert plan.assignment.tolist() == assignment
    np.testing.assert_allclose(plan.apply(signals.fused), merged, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_retention_1_leaves_the_features_untouched(method):
    signals = random_signals(30, 0)
    assert methods.decide(signals, Options(method=method)).apply(signals.fused) is signals.fused


def test_bfloat16_signals_are_compared_in_float32():
    rounded = Signals(*(x.bfloat16() for x in list(vars(random_signals(300, 2)).values())[:6]))
    plan = methods.decide(rounded, Options(retention=0.2, method="merge3d"))
    assert plan.assignment.tolist() == by_the_paper("merge3d", rounded, 60, 0)[1]


@pytest.mark.parametrize(
    ("total", "retention", "count"),
    [(100, 0.29, 29), (100, 0.001, 1), (1512, 0.3, 453), (1000, 0.999, 999), (7, 1e-300, 1)],
)
def test_kept_count_is_exact(total, retention, count):
    assert kept_count(total, retention) == count


def test_scores_equal_the_full_attention_map():
    q, k = torch.randn(2, 2, 3, 900, 16, generator=torch.Generator().manual_seed(0))
    full = (q.double() @ k.double().mT / 4).softmax(-1).mean((1, 2))
    torch.testing.assert_close(received(q, k), full.float())


def test_scores_of_bfloat16_queries_come_from_unrounded_logits():
    q, k = (
        3 * torch.randn(2, 1, 2, 200, 16, generator=torch.Generator().manual_seed(0))
    ).bfloat16()
    full = (q.double() @ k.double().mT / 4).softmax(-1).mean((1, 2))
    torch.testing.assert_close(received(q, k), full.float())


def test_a_token_of_size_n_acts_as_n_copies():
    q, k, v = torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    size = torch.tensor([1, 3, 2, 1, 4])
    copies = [x.repeat_interleave(size, dim=2) for x in (q, k, v)]
    weighted = Attention(size[None].float())(q, k, v)
    torch.testing.assert_close(weighted.repeat_interleave(size, dim=1), Attention()(*copies))
    score = received(q, k, size[None].float())
    torch.testing.assert_close(score.repeat_interleave(size, dim=1), received(*copies[:2]))
