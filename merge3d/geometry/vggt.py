"""VGGT across all frames: projected into VG-LLM's tokens, or as a guide for any model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.utils import cached_file

from merge3d.geometry.aggregator import PATCH, SPECIAL, Aggregator, Block, VGGTConfig
from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.encoding import Encoding, normalise, pool_patches
from merge3d.layers.linear import pack_linears, widen_stream
from merge3d.layers.stack import Stack
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights, read_checkpoint
from merge3d.scene import Shape

CHECKPOINT = "facebook/VGGT-1B"
SIDE = 518
COLUMNS = SIDE // PATCH
# transformers' name (before and after 5.19's renaming) to the checkpoint's.
_NAMES = {
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}
_QKV = re.compile(r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)")


@dataclass(frozen=True)
class Parts:
    """Where a checkpoint keeps VGGT and its projector, and how large they are."""

    prefix: str
    projector_prefix: str
    projector_width: int
    vggt: VGGTConfig
    reference: int  # the frame whose camera is the origin


class VGGT:
    def __init__(self, config: VGGTConfig, prefix: str, weights: Weights) -> None:
        self.dino = load_dino(config, weights, prefix + "patch_embed.")
        self.aggregator = weights.build(lambda: Aggregator(config), prefix)
        self._dtype = weights.dtype
        self._ready(self.dino)
        self._ready(self.aggregator)
        self._stack = Stack(list(self.dino.encoder.layer), special=SPECIAL)
        blocks = self.aggregator.modules()
        self.rotaries = [block.attn.rotary for block in blocks if isinstance(block, Block)]

    def embed(self, pixels: Tensor, grid: Shape, retention: float) -> Steps[Tensor]:
        x = self.dino.embeddings(normalise(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        out = yield from self._stack(x, retention)
        return self.dino.layernorm(out.features[:, SPECIAL:]).to(self._dtype)

    def _ready(self, module: nn.Module) -> None:
        pack_linears(module, gelu=True)
        widen_stream(module, self._dtype)  # as its authors have it, through autocast


class FusedVGGT(VGGT):
    """VG-LLM's. Its frames have one shape, and a token is 2x2 patches."""

    def __init__(self, parts: Parts, out_width: int, weights: Weights) -> None:
        super().__init__(parts.vggt, parts.prefix, weights)
        sizes = 2 * parts.vggt.embed_dim, parts.projector_width, out_width
        self.projector = weights.build(lambda: Projector(*sizes), parts.projector_prefix)
        self._ready(self.projector)
        self.reference = parts.reference

    def descriptors(self, states: Sequence[Tensor], grids: Sequence[Shape]) -> Tensor:
        return pool_patches(torch.stack(list(states)), COLUMNS, 2).flatten(0, 1)

    def __call__(
        self, states: Sequence[Tensor], grids: Sequence[Shape], retention: float, scored: bool
    ) -> Steps[Encoding]:
        patches = torch.stack(list(states))
        out = yield from self.aggregator(patches, COLUMNS, self.reference, retention, scored)
        pooled = out.map(lambda x: pool_patches(x, COLUMNS, 2))
        return replace(pooled, features=self.projector(out.features)).map(lambda x: x.flatten(0, 1))


class VGGTGuide(VGGT):
    """Meta's checkpoint. Each frame is centred in a white square, as VGGT takes mixed shapes."""

    def __init__(self, weights: Weights, checkpoint: str | None) -> None:
        checkpoint = checkpoint or CHECKPOINT
        config = json.loads(Path(cached_file(checkpoint, "config.json")).read_bytes())
        own = Weights(read_checkpoint(checkpoint), weights.device, weights.dtype)
        super().__init__(VGGTConfig(**config.get("vggt_config", {})), "aggregator.", own)

    def embed(self, pixels: Tensor, grid: Shape, retention: float) -> Steps[Tensor]:
        rows, columns = (slice(PATCH * part.start, PATCH * part.stop) for part in _window(grid))
        square = pixels.new_full((len(pixels), 3, SIDE, SIDE), 255, dtype=torch.float32)
        view = square[..., rows, columns]
        view.copy_(F.interpolate(pixels.float(), view.shape[2:], mode="bicubic", antialias=True))
        return super().embed(square, grid, retention)

    def descriptors(self, states: Sequence[Tensor], grids: Sequence[Shape]) -> Tensor:
        return torch.cat(list(map(_tokens, states, grids)))

    def __call__(
        self, states: Sequence[Tensor], grids: Sequence[Shape], retention: float, scored: bool
    ) -> Steps[Encoding]:
        out = yield from self.aggregator(torch.stack(list(states)), COLUMNS, 0, retention, scored)
        return out.map(lambda x: self.descriptors(x.unbind(), grids))


def _window(grid: Shape) -> list[slice]:
    """The rows and columns of the square's patches that show a frame."""
    sides = [max(1, round(COLUMNS * side / max(grid))) for side in grid]
    return [slice((COLUMNS - side) // 2, (COLUMNS + side) // 2) for side in sides]


def _tokens(patches: Tensor, grid: Shape) -> Tensor:
    """A square's [P, ...] to the frame's [T, ...]."""
    shown = patches.reshape(COLUMNS, COLUMNS, -1)[tuple(_window(grid))].permute(2, 0, 1)
    return F.adaptive_avg_pool2d(shown, grid).flatten(1).T.reshape(-1, *patches.shape[1:])


class Projector(nn.Module):
    """Each 2x2 square of VGGT's patches to one token of the language model's width."""

    def __init__(self, width: int, hidden: int, out: int) -> None:
        super().__init__()
        self.ln_q = nn.RMSNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(4 * width, hidden), nn.GELU(), nn.Linear(hidden, out))

    def forward(self, patches: Tensor) -> Tensor:
        grid = self.ln_q(patches).unflatten(1, (-1, COLUMNS))
        squares = grid.unfold(1, 2, 2).unfold(2, 2, 2).permute(0, 1, 2, 4, 5, 3)
        return self.mlp(squares.flatten(3).flatten(1, 2))


def load_dino(config: VGGTConfig, weights: Weights, prefix: str) -> Dinov2WithRegistersModel:
    """VGGT's first stage is DINOv2 with registers: transformers' model, under other names."""
    dino = Dinov2WithRegistersConfig(
        hidden_size=config.embed_dim,
        num_hidden_layers=config.patch_embed_depth,
        num_attention_heads=config.num_heads,
        image_size=SIDE,
        patch_size=PATCH,
        num_register_tokens=SPECIAL - 1,
        layer_norm_eps=1e-6,
        attn_implementation=IMPLEMENTATION,
    )

    def find(name: str) -> Tensor:
        if name.endswith("mask_token"):  # for training only
            return torch.zeros(1, config.embed_dim, device=weights.device, dtype=weights.dtype)
        for theirs, ours in _NAMES.items():
            name = re.sub(theirs, ours, name)
        if part := _QKV.search(name):
            return weights.take(prefix + _QKV.sub("attn.qkv", name)).chunk(3)["qkv".index(part[1])]
        return weights.take(prefix + name)

    return weights.build(lambda: Dinov2WithRegistersModel(dino), find)
