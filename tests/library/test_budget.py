"""`encoder_retention` as a scene's budget."""

from hashlib import sha256

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from merge3d import budget
from merge3d.budget import GROUPED, RESIZED, WHOLE
from merge3d.encoder import Encoder
from merge3d.towers.resizing import smaller_grid
from tests.support.calls import Tally, picture

GRID, TOKENS = (2, 8), 16


def pan(starts):
    """Views of a long wall of unlike things, each from its column in `starts`."""
    wall = torch.randn(2, 2000, 256, generator=torch.Generator().manual_seed(0))
    looks = torch.stack([wall[:, start : start + 8].flatten(0, 1) for start in starts])
    digests = [sha256(b"%d" % start).hexdigest() for start in starts]
    return F.normalize(looks, dim=-1).flatten(0, 1), [GRID] * len(digests), digests


@given(
    starts=st.lists(st.integers(0, 60), min_size=1, max_size=20),
    percent=st.integers(1, 99),
    costs=st.sampled_from([GROUPED, RESIZED, WHOLE]),
)
def test_the_work_keeps_to_the_budget(starts, percent, costs):
    shares = budget.allot(*pan(starts), percent / 100, costs)
    allowed = max(len(starts) * costs.work(percent / 100), budget.SMALL_SCENE)
    assert 0 < sum(map(costs.work, shares)) <= allowed + 1e-3
    assert set(shares) <= {0, *costs.losses}


def test_views_that_do_not_overlap_are_all_encoded_where_a_share_saves_work():
    for costs in GROUPED, RESIZED:
        shares = budget.allot(*pan(range(0, 128, 8)), 0.375, costs)
        assert all(shares) and shares[-1] == max(shares)
    assert sorted(budget.allot(*pan(range(0, 128, 8)), 0.375, WHOLE)) == [0] * 10 + [1] * 6


@given(
    grid=st.tuples(st.integers(1, 60), st.integers(1, 60)), share=st.sampled_from([*RESIZED.losses])
)
def test_a_smaller_frame_has_at_most_its_share(grid, share):
    rows, columns = smaller_grid(grid, share)
    assert 1 <= rows * columns <= max(1, share * grid[0] * grid[1])
    assert rows <= grid[0] and columns <= grid[1] and (share < 1 or (rows, columns) == grid)


def test_a_camera_that_stands_still_leaves_its_work_to_the_other_views():
    shares = budget.allot(*pan([0] * 13 + [8, 16, 24]), 0.375, GROUPED)
    assert sorted(shares[:13]) == [0] * 12 + [7 / 8]
    assert shares[13:] == [7 / 8] * 3


def test_the_price_of_leaving_a_frame_out_is_the_change_in_the_whole_loss():
    copied = torch.rand(6, 5, 6, generator=torch.Generator().manual_seed(0))
    copied.diagonal(dim1=0, dim2=2).zero_()
    weight, encoded = torch.arange(1.0, 7), {0, 2, 3, 5}

    def loss(frames):
        return (copied[..., sorted(frames)].amin(2).mean(1) * weight).sum()

    owner, flags = torch.arange(30) // 5, torch.tensor([f in encoded for f in range(6)])
    prices = budget._leaving_out(copied.flatten(0, 1), owner, weight, flags)
    for frame in encoded:
        torch.testing.assert_close(prices[frame], loss(encoded - {frame}) - loss(encoded))


def test_a_frame_that_is_left_out_copies_what_it_shows_from_the_other_views():
    looks, grids, _ = pan([0, 4, 8])
    sources = budget.sources(looks, grids, [1, 0, 1])
    assert torch.equal(torch.cat([looks[:TOKENS], looks[-TOKENS:]])[sources], looks)


@pytest.fixture
def files(tmp_path):
    """Six views, of which the third is the second again."""
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for path, seed in zip(paths, [0, 1, 1, 2, 3, 4], strict=True):
        picture(seed, (518, 56)).save(path)
    return paths


def test_a_repeated_view_is_encoded_once_and_keeps_its_tokens(tiny_encoder, files):
    encoder = Encoder(tiny_encoder.backbone, report=Tally())
    tokens = encoder(files[:4], encoder_retention=0.9).tokens
    assert encoder.report["frames_encoded"] <= 3
    assert tokens.shape == encoder(files[:4]).tokens.shape


def test_the_tokens_do_not_depend_on_what_the_cache_held(tiny_encoder, files):
    used, fresh = (Encoder(tiny_encoder.backbone, size, Tally()) for size in (2**30, 0))
    used(files)
    for start in range(3):
        for retention in (0.2, 0.375, 0.7):
            window = files[start : start + 4]
            ours, lone = (each(window, encoder_retention=retention) for each in (used, fresh))
            assert torch.equal(ours.tokens, lone.tokens)
    assert used.report["frame_cache_hits"] > fresh.report["frame_cache_hits"]


def test_a_sliding_window_costs_less_than_a_third_of_a_cold_one():
    known, cold, slid = set(), 0, 0
    for start in range(24):
        shares = budget.allot(*pan(range(3 * start, 3 * start + 48, 3)), 0.375, GROUPED)
        parts = set(enumerate(shares, start))
        cold += sum(map(GROUPED.work, shares))
        slid += sum(GROUPED.work(share) for _, share in parts - known)
        known |= parts
    assert slid < cold / 3


@pytest.mark.parametrize("retention", [5e-324, 1e-300, 1e-9, 0.8, 1 - 1e-16])
@pytest.mark.parametrize("frames", [1, 5])
def test_any_budget_gives_every_token(tiny_encoder, files, retention, frames):
    tokens = tiny_encoder(files[:frames], encoder_retention=retention).tokens
    assert len(tokens) == 36 * frames and tokens.isfinite().all()


def test_a_small_scene_keeps_its_detail(tiny_encoder, files):
    for count in 1, 3, 4:
        exact, fast = (tiny_encoder(files[2:][:count], encoder_retention=r) for r in (1, 0.25))
        assert torch.equal(exact.tokens, fast.tokens) == (count <= budget.SMALL_SCENE)
