"""Qwen3-VL's vision tower on transformers' modules. It may give features from further depths."""

from copy import copy
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from merge3d.budget import RESIZED
from merge3d.layers.attention import Attention
from merge3d.layers.encoding import Encoding
from merge3d.layers.linear import pack_linears
from merge3d.layers.rotary import Rotary
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights
from merge3d.towers.patch_embedding import PatchEmbedding
from merge3d.towers.qwen import rotary
from merge3d.towers.resizing import at_share

GRIDS = 8  # whose positions are kept


class Qwen3Tower:
    costs = RESIZED

    def __init__(
        self, config: PreTrainedConfig, weights: Weights, module: Any = Qwen3VLVisionModel
    ) -> None:
        vision = copy(config.vision_config)
        vision._attn_implementation = "sdpa"
        self.model = weights.build(lambda: module(vision), weights.prefix("visual."))
        pack_linears(self.model)
        self._embed = PatchEmbedding(self.model.patch_embed.proj, [0.5] * 3, [0.5] * 3)
        has_depths = hasattr(self.model, "deepstack_merger_list")
        self._depths = list(vision.deepstack_visual_indexes) if has_depths else []
        self._width = vision.hidden_size // vision.num_heads
        self._rotary = Rotary(vision.num_heads, self._width // 2)
        self.rotaries = [self._rotary]
        self._remembered = lru_cache(GRIDS)(self._places)

    def __call__(self, pixels: Tensor, share: float) -> Steps[Encoding]:
        config = self.model.config
        return at_share(self._encode, pixels, share, config.patch_size * config.spatial_merge_size)

    def _encode(self, pixels: Tensor) -> Steps[Encoding]:
        """A token's features are its row for the language model, and then each depth's row."""
        model, config = self.model, self.model.config
        unit = config.spatial_merge_size
        rows, columns = (side // config.patch_size for side in pixels.shape[2:])
        # A CUDA graph must not read what a cache may drop.
        places = self._remembered if pixels.is_cpu else self._places
        order, offsets, rope = places(rows, columns)
        x = self._embed(pixels, (rows, columns)).index_select(1, order).add_(offsets)

        attention, deep = Attention(observe=True), []
        for depth, block in enumerate(model.blocks):
            qkv = self._rotary(block.attn.qkv(block.norm1(x)), rope)
            x = x + block.attn.proj(attention(*(part.transpose(1, 2) for part in qkv)).flatten(2))
            x = x + block.mlp(block.norm2(x))
            if depth in self._depths:
                merger = model.deepstack_merger_list[self._depths.index(depth)]
                deep.append(merger(x))
            yield

        seen = attention.encoding(x, scored="later")
        seen = seen.map(lambda each: each.unflatten(1, (-1, unit**2)).mean(2))
        features = torch.cat([model.merger(x), *deep], dim=1)
        return Encoding(features.unflatten(0, (len(x), -1)), seen.key, seen.score)

    def _places(self, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """An order in which a token's patches come together, and their two kinds of position."""
        model, unit = self.model, self.model.config.spatial_merge_size
        table = model.pos_embed.weight.unflatten(0, (1, model.num_grid_per_side, -1))
        order = torch.arange(rows * columns, device=table.device)
        order = order.view(rows // unit, unit, -1, unit).transpose(1, 2).flatten()
        grid = table.float().permute(0, 3, 1, 2)  # channels last
        grid = F.interpolate(grid, (rows, columns), mode="bilinear", align_corners=True)
        offsets = grid.flatten(2).mT[:, order].to(table.dtype)
        return order, offsets, rotary(order, columns, self._width)
