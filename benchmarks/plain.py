"""Peers that follow the paper and VG-LLM's specification literally, with every map built."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, image_utils
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from merge3d.backbones.vgllm import vggt_parts
from merge3d.merge.signals import Signals


def merge(signals: Signals, count: int) -> Tensor:
    """The supplement's pseudo-code, line by line."""
    geometry = F.normalize(signals.features_3d.float(), dim=-1)
    spatial_map = geometry @ geometry.T
    is_target = torch.zeros_like(signals.score_2d, dtype=torch.bool)
    is_target[signals.score_2d.topk(count).indices] = True
    keys = F.normalize(signals.key_2d, dim=-1)
    semantic = keys[~is_target] @ keys[is_target].T
    spatial = spatial_map[~is_target][:, is_target]
    spatial = (spatial - spatial.min()) / (spatial.max() - spatial.min() + 1e-6)
    group = (semantic * spatial).argmax(dim=1)
    targets, merges = signals.fused[is_target], signals.fused[~is_target]
    sums = torch.zeros_like(targets).index_add_(0, group, merges)
    return targets + sums / group.bincount(minlength=count).clamp_min(1)[:, None]


class PlainEncoders:
    """transformers' own Qwen tower, and VGGT as plain functions of the checkpoint's tensors."""

    def __init__(self, config: Any, tensors: Mapping[str, Tensor]) -> None:
        self._geometry, self._tensors = vggt_parts(config), tensors
        self._received: list[Tensor] = []
        AttentionInterface.register("plain", lambda _, q, k, v, **__: (self._attend(q, k, v), None))
        vision = copy(config.vision_config)
        vision._attn_implementation = "plain"
        self._tower = Qwen2_5_VisionTransformerPretrainedModel._from_config(vision).eval()
        state = {name: tensors[f"visual.{name}"] for name in self._tower.state_dict()}
        self._tower.load_state_dict(state, assign=True)
        self._tower.to(next(iter(state.values())).device)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Fused tokens, and the attention received per patch in 2D (by window) and in 3D."""
        semantic = self._qwen(pixels)
        score_2d = torch.cat(self._received[-len(pixels) :])
        geometry = self._project(self._vggt(pixels))
        score_3d, self._received = self._received[-1].view(len(pixels), -1)[:, 5:], []
        return semantic + geometry, score_2d, score_3d

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attention = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1)
        if self._scored:
            self._received.append(attention.mean((1, 2)))
        return (attention @ v).transpose(1, 2)

    def _normalised(self, pixels: Tensor, mean: Any, std: Any) -> Tensor:
        mean, std = torch.tensor([mean, std], device=pixels.device)[..., None, None]
        return ((pixels / 255 - mean) / std).to(self._tower.dtype)

    def _qwen(self, pixels: Tensor) -> Tensor:
        frames, rows, columns = len(pixels), pixels.shape[2] // 28, pixels.shape[3] // 28
        x = pixels[..., : 28 * rows, : 28 * columns]
        x = self._normalised(x, image_utils.OPENAI_CLIP_MEAN, image_utils.OPENAI_CLIP_STD)
        x = x.view(frames, 3, 1, rows, 2, 14, columns, 2, 14).permute(0, 3, 6, 4, 7, 1, 2, 5, 8)
        x = torch.cat([x, x], dim=6).reshape(-1, 3 * 2 * 14 * 14)
        grid = torch.tensor([[1, 2 * rows, 2 * columns]] * frames, device=x.device)
        self._scored = False
        last = self._tower.blocks[-1]
        with last.register_forward_pre_hook(lambda *_: setattr(self, "_scored", True)):
            return self._tower(x, grid).pooler_output

    def _get(self, name: str) -> Tensor:
        return self._tensors[self._geometry.prefix + name]

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self._get(f"{name}.weight"), self._get(f"{name}.bias")

    def _norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self._pair(name), eps)

    def _block(self, x: Tensor, name: str, eps: float, angles: Tensor | None = None) -> Tensor:
        qkv = F.linear(self._norm(x, f"{name}.norm1", eps), *self._pair(f"{name}.attn.qkv"))
        q, k, v = qkv.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        if angles is not None:
            q = _rotate(self._norm(q, f"{name}.attn.q_norm", eps), angles)
            k = _rotate(self._norm(k, f"{name}.attn.k_norm", eps), angles)
        mixed = F.linear(self._attend(q, k, v).flatten(2), *self._pair(f"{name}.attn.proj"))
        x = x + self._get(f"{name}.ls1.gamma") * mixed
        hidden = F.linear(self._norm(x, f"{name}.norm2", eps), *self._pair(f"{name}.mlp.fc1"))
        hidden = F.linear(F.gelu(hidden), *self._pair(f"{name}.mlp.fc2"))
        return x + self._get(f"{name}.ls2.gamma") * hidden

    def _dino(self, pixels: Tensor) -> Tensor:
        mean, std = image_utils.IMAGENET_DEFAULT_MEAN, image_utils.IMAGENET_DEFAULT_STD
        x = self._normalised(pixels, mean, std)
        x = F.conv2d(x, *self._pair("patch_embed.patch_embed.proj"), stride=14)
        table = self._get("patch_embed.pos_embed")
        grid = table[:, 1:].mT.unflatten(2, (37, 37)).float()
        x = x + F.interpolate(grid, x.shape[2:], mode="bicubic", antialias=True).to(x.dtype)
        first = self._get("patch_embed.cls_token") + table[:, :1]
        special = torch.cat([first, self._get("patch_embed.register_tokens")], dim=1)
        x = torch.cat([special.expand(len(x), -1, -1), x.flatten(2).mT], dim=1)
        for i in range(self._geometry.vggt.patch_embed_depth):
            x = self._block(x, f"patch_embed.blocks.{i}", 1e-6)
        return self._norm(x, "patch_embed.norm", 1e-6)[:, 5:]

    def _vggt(self, pixels: Tensor) -> Tensor:
        frames, rows, self._scored = len(pixels), pixels.shape[2] // 14, False
        special = torch.cat([self._get("camera_token"), self._get("register_token")], dim=2)
        x = torch.cat([special[0, [0] + [1] * (frames - 1)], self._dino(pixels)], dim=1)
        positions = F.pad(
            torch.cartesian_prod(torch.arange(rows), torch.arange(37)) + 1, (0, 0, 5, 0)
        )
        angles = (positions[..., None] * 100 ** -(torch.arange(16) / 16)).to(x.device)
        pairs = self._geometry.vggt.depth - 1
        for i in range(pairs):
            local = self._block(x, f"frame_blocks.{i}", 1e-5, angles)
            joined, self._scored = local.flatten(0, 1)[None], i == pairs - 1
            x = self._block(joined, f"global_blocks.{i}", 1e-5, angles.repeat(frames, 1, 1))
            x = x.view(local.shape)
        return torch.cat([local, x], dim=-1)[:, 5:].unflatten(1, (rows, 37))

    def _project(self, grid: Tensor) -> Tensor:
        def get(name: str) -> Tensor:
            return self._tensors[self._geometry.projector_prefix + name]

        x = grid[:, : grid.shape[1] // 2 * 2, :36]
        x = F.rms_norm(x, x.shape[-1:], get("ln_q.weight"), 1e-6)
        x = torch.cat([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], dim=-1).flatten(0, 2)
        x = F.gelu(F.linear(x, get("mlp.0.weight"), get("mlp.0.bias")))
        return F.linear(x, get("mlp.2.weight"), get("mlp.2.bias"))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (2, 2, 16)).unbind(-2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-2).flatten(-3)
