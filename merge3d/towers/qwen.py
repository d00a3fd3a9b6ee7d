"""Qwen2.5-VL's vision tower on transformers' modules, with windows batched by size.

transformers' own forward calls attention once per window, and does not give out keys.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.attention import Attention, rotate
from merge3d.layers.patches import SHALLOW_LAYERS, PatchGroups
from merge3d.merge.signals import Encoding

ROPE_BASE = 10_000


def run_tower(tower: Any, pixels: Tensor, retention: float) -> Encoding:
    """Normalised `pixels` [F, 3, H, W], in whole tokens, to [F, T, ...] in raster order."""
    config = tower.config
    patch, unit = config.patch_size, config.spatial_merge_size
    columns = pixels.shape[3] // patch
    order, windows = _window_order(pixels.shape[2] // patch, columns, config)
    order = order.to(pixels.device)

    # A still image is repeated along the convolution's time axis.
    x = pixels.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
    x = x.flatten(1, 2)[:, order, :, None].expand(-1, -1, -1, config.temporal_patch_size, -1, -1)
    x = F.linear(x.flatten(2), tower.patch_embed.proj.weight.flatten(1))

    width = config.hidden_size // config.num_heads
    steps = torch.arange(width // 4, device=x.device) / (width // 4)
    position = torch.stack([order // columns, order % columns], dim=1)
    angle = (position[..., None] * ROPE_BASE**-steps).flatten(1)
    angle = torch.cat([-angle, angle], dim=1)[:, None]
    cos, sin = angle.cos(), angle.sin()

    groups, last = PatchGroups(x, 1), Attention(observe=True)
    for depth, block in enumerate(tower.blocks):
        if depth == SHALLOW_LAYERS:
            groups = PatchGroups(x, retention)
        q, k, v = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, -1, width)).unbind(2)
        qkv = rotate(q, cos, sin, width // 2), rotate(k, cos, sin, width // 2), v
        if depth in config.fullatt_block_indexes:
            mixed = last(*(part.transpose(1, 2) for part in qkv))
        else:
            mixed = _within_windows(qkv, windows)
        x = x + block.attn.proj(mixed.flatten(2))
        # Groups cut across windows, so only the MLP, two thirds of the work, runs on them.
        x = x + groups.spread(block.mlp(block.norm2(groups.pool(x))))

    seen = last.encoding(x, scored=True).map(lambda x: x.unflatten(1, (-1, unit**2)).mean(2))
    features = tower.merger(x).unflatten(0, (len(x), -1))
    raster = order[:: unit**2].argsort()
    return Encoding(features, seen.key, seen.score).map(lambda x: x[:, raster])


def _window_order(rows: int, columns: int, config: Any) -> tuple[Tensor, list[tuple[int, int]]]:
    """Patches sorted by window size, window and token; and each (window size, patches) run."""
    side, unit = config.window_size // config.patch_size, config.spatial_merge_size
    row, column = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T
    window = row // side * columns + column // side
    size = window.bincount()[window]
    token = row // unit * columns + column // unit
    order = ((size * len(row) + window) * len(row) + token).argsort(stable=True)
    sizes, lengths = size.unique(return_counts=True)
    return order, list(zip(sizes.tolist(), lengths.tolist(), strict=True))


def _within_windows(qkv: tuple[Tensor, ...], windows: list[tuple[int, int]]) -> Tensor:
    """Attention on [F, P, heads, width] with one call for each size of window."""
    runs = zip(*(part.split([length for _, length in windows], dim=1) for part in qkv), strict=True)
    mixed = []
    for (size, _), run in zip(windows, runs, strict=True):
        parts = (part.reshape(-1, size, *part.shape[2:]).transpose(1, 2) for part in run)
        mixed.append(Attention()(*parts).reshape(run[0].shape))
    return torch.cat(mixed, dim=1)
