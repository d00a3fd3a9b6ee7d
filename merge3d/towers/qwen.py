"""Qwen2.5-VL's vision tower on transformers' modules, with windows batched by size.

transformers' own forward calls attention once per window, and does not give out keys.
"""

from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from merge3d.budget import RESIZED
from merge3d.layers.attention import Attention
from merge3d.layers.encoding import Encoding, to_device
from merge3d.layers.linear import pack_linears
from merge3d.layers.rotary import Rotary
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights
from merge3d.towers.patch_embedding import PatchEmbedding
from merge3d.towers.resizing import at_share

ROPE_BASE = 10_000
ALIGNMENT = 64


class QwenTower:
    costs = RESIZED

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        vision = copy(config.vision_config)
        vision._attn_implementation = "sdpa"
        self.model = weights.build(
            lambda: Qwen2_5_VisionTransformerPretrainedModel(vision), weights.prefix("visual.")
        )
        for block in self.model.blocks:
            _align(block.mlp)
            block.norm1, block.norm2 = map(_fused, (block.norm1, block.norm2))
        pack_linears(self.model)
        self._embed = PatchEmbedding(self.model.patch_embed.proj, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        self._rotary = Rotary(vision.num_heads, vision.hidden_size // vision.num_heads // 2)
        self.rotaries = [self._rotary]

    def __call__(self, pixels: Tensor, share: float) -> Steps[Encoding]:
        config = self.model.config
        return at_share(self._encode, pixels, share, config.patch_size * config.spatial_merge_size)

    def _encode(self, pixels: Tensor) -> Steps[Encoding]:
        """[F, T, ...] in raster order. A partial token at the right or the bottom is left out."""
        config = self.model.config
        patch, unit = config.patch_size, config.spatial_merge_size
        rows, columns = (side // (patch * unit) * unit for side in pixels.shape[2:])
        order, windows = _window_order(
            rows, columns, config.window_size // patch, unit, pixels.device
        )

        x = self._embed(pixels, (rows, columns))[:, order]
        rope = rotary(order, columns, config.hidden_size // config.num_heads)

        last = Attention(observe=True)
        for depth, block in enumerate(self.model.blocks):
            qkv = self._rotary(block.attn.qkv(block.norm1(x)), rope)
            if depth in config.fullatt_block_indexes:
                mixed = last(*(part.transpose(1, 2) for part in qkv))
            else:
                mixed = _within_windows(qkv, windows)
            x = x + block.attn.proj(mixed.flatten(2))
            x = x + block.mlp(block.norm2(x))
            yield

        seen = last.encoding(x, scored="later").map(lambda x: x.unflatten(1, (-1, unit**2)).mean(2))
        x = x.nan_to_num()  # in float16, the last block of the 3B model's tower can overflow
        features = self.model.merger(x).unflatten(0, (len(x), -1))
        raster = order[:: unit**2].argsort()
        return Encoding(features, seen.key, seen.score).map(lambda x: x[:, raster])


def _align(mlp: Any) -> None:
    """Pad the hidden width with zeros. A GPU's fast kernels do not take the checkpoint's 3,420."""
    if spare := -mlp.up_proj.out_features % ALIGNMENT:
        for layer in (mlp.gate_proj, mlp.up_proj):
            layer.weight.data = F.pad(layer.weight, (0, 0, 0, spare))
            layer.bias.data = F.pad(layer.bias, (0, spare))
        mlp.down_proj.weight.data = F.pad(mlp.down_proj.weight, (0, spare))


def _fused(norm: Any) -> nn.Module:
    """PyTorch's own norm is one kernel, where transformers' is eight."""
    fused = nn.RMSNorm(len(norm.weight), norm.variance_epsilon)
    fused.weight = norm.weight
    return fused


def rotary(order: Tensor, columns: int, width: int) -> Tensor:
    """Cosines and signed sines of each patch's row and column, [1, P, 2, width]."""
    steps = torch.arange(width // 4, device=order.device) / (width // 4)
    position = torch.stack([order // columns, order % columns], dim=1)
    angle = (position[..., None] * ROPE_BASE**-steps).flatten(1)
    angle = torch.cat([-angle, angle], dim=1)
    return torch.stack([angle.cos(), angle.sin()], dim=1)[None]


@cache  # a CUDA graph reads it at one address for good
def _window_order(
    rows: int, columns: int, side: int, unit: int, device: torch.device
) -> tuple[Tensor, list[tuple[int, int]]]:
    """Patches sorted by window size, window and token; and each (window size, patches) run."""
    row, column = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T
    window = row // side * columns + column // side
    size = window.bincount()[window]
    token = row // unit * columns + column // unit
    order = ((size * len(row) + window) * len(row) + token).argsort(stable=True)
    sizes, lengths = size.unique(return_counts=True)
    return to_device(order, device), list(zip(sizes.tolist(), lengths.tolist(), strict=True))


def _within_windows(qkv: tuple[Tensor, ...], windows: list[tuple[int, int]]) -> Tensor:
    """Attention on [F, P, heads, width] with one call for each size of window."""
    runs = zip(*(part.split([length for _, length in windows], dim=1) for part in qkv), strict=True)
    mixed = []
    for (size, _), run in zip(windows, runs, strict=True):
        parts = (part.reshape(-1, size, *part.shape[2:]).transpose(1, 2) for part in run)
        mixed.append(Attention()(*parts).reshape(run[0].shape))
    return torch.cat(mixed, dim=1)
