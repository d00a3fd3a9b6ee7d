"""A share of a frame, for a tower that takes any resolution: the frame, made smaller."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.encoding import Encoding
from merge3d.layers.later import changed
from merge3d.layers.steps import Steps
from merge3d.scene import Shape


def smaller_grid(grid: Shape, share: float) -> Shape:
    """Of about the same proportions, with at most that share of the tokens, but at least one."""
    tokens = max(1, math.floor(share * grid[0] * grid[1]))
    short = max(1, min(tokens, round(min(grid) * math.sqrt(share))))
    long = min(max(grid), tokens // short)
    return (short, long) if grid[0] <= grid[1] else (long, short)


def at_share(
    encode: Callable[[Tensor], Steps[Encoding]], pixels: Tensor, share: float, cell: int
) -> Steps[Encoding]:
    """Each token of the whole frame is a copy of the smaller frame's token in its place."""
    grid = pixels.shape[2] // cell, pixels.shape[3] // cell
    small = smaller_grid(grid, share)
    if small == grid:
        return (yield from encode(pixels))
    whole = pixels[:, :, : grid[0] * cell, : grid[1] * cell].float()
    size = [side * cell for side in small]
    smaller = F.interpolate(whole, size, mode="bicubic", antialias=True)
    seen = yield from encode(smaller.clamp_(0, 255).round_())
    rows, columns = (
        (2 * torch.arange(many, device=pixels.device) + 1) * few // (2 * many)
        for many, few in zip(grid, small, strict=True)
    )
    sources = (rows[:, None] * small[1] + columns).flatten()
    seen = seen.map(lambda x: x[:, sources])
    scale = math.prod(small) / math.prod(grid)  # a frame's scores still sum to about 1
    return replace(seen, score=changed(seen.score, lambda score: score * scale))
