"""Qwen3-VL's vision tower on transformers' modules. It also gives features from three depths."""

from copy import copy

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from merge3d.layers.attention import Attention
from merge3d.layers.encoding import Encoding, normalise, to_device
from merge3d.layers.linear import pack_linears
from merge3d.layers.patches import SHALLOW_LAYERS, PatchGroups
from merge3d.layers.rotary import Rotary
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights
from merge3d.towers.qwen import embed_patches, rotary


class Qwen3Tower:
    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        vision = copy(config.vision_config)
        vision._attn_implementation = "sdpa"
        self.model = weights.build(lambda: Qwen3VLVisionModel(vision), weights.prefix("visual."))
        pack_linears(self.model)
        self._width = vision.hidden_size // vision.num_heads
        self._rotary = Rotary(vision.num_heads, self._width // 2)
        self.rotaries = [self._rotary]

    def __call__(self, pixels: Tensor, share: float) -> Steps[Encoding]:
        """A token's features are its row for the language model, and then each depth's row."""
        model, config = self.model, self.model.config
        unit = config.spatial_merge_size
        rows, columns = (side // config.patch_size for side in pixels.shape[2:])
        order = torch.arange(rows * columns).view(rows // unit, unit, -1, unit).transpose(1, 2)
        order = to_device(order.flatten(), pixels.device)  # a token's patches come together
        x = embed_patches(normalise(pixels, [0.5] * 3, [0.5] * 3), model, order, (rows, columns))
        table = model.pos_embed.weight.unflatten(0, (1, model.num_grid_per_side, -1))
        table = table.float().permute(0, 3, 1, 2)  # channels last
        table = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        x = x + table.flatten(2).mT[:, order].to(x.dtype)
        rope = rotary(order, columns, self._width)

        groups, attention, deep = PatchGroups(x, 1), Attention(observe=True), []
        y = members = x
        for depth, block in enumerate(model.blocks):
            if depth == SHALLOW_LAYERS:
                x, groups = y, PatchGroups(y, share)
                y = members = groups.typical(x)
                rope, attention = groups.typical(rope), Attention(groups.size, observe=True)
            qkv = self._rotary(block.attn.qkv(block.norm1(y)), rope)
            y = y + block.attn.proj(attention(*(part.transpose(1, 2) for part in qkv)).flatten(2))
            y = y + block.mlp(block.norm2(y))
            if depth in config.deepstack_visual_indexes:
                merger = model.deepstack_merger_list[config.deepstack_visual_indexes.index(depth)]
                deep.append(merger(groups.restore(x, members, y)))
            yield

        seen = attention.encoding(y, scored=True).map(groups.spread)
        seen = seen.map(lambda each: each.unflatten(1, (-1, unit**2)).mean(2))
        features = torch.cat([model.merger(groups.restore(x, members, y)), *deep], dim=1)
        return Encoding(features.unflatten(0, (len(x), -1)), seen.key, seen.score)
