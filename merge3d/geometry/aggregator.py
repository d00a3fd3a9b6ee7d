"""VGGT's aggregator: attention within each frame and across all frames, in turn."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from merge3d.layers.attention import Attention
from merge3d.layers.encoding import Encoding
from merge3d.layers.patches import PatchGroups
from merge3d.layers.rotary import Rotary
from merge3d.layers.steps import Steps

PATCH = 14
HEAD_WIDTH = 64
SPECIAL = 5  # one camera token and four register tokens open each frame
ROPE_BASE = 100


@dataclass(frozen=True)
class VGGTConfig:
    """The defaults are VGGT-1B."""

    embed_dim: int = 1024
    num_heads: int = 16
    depth: int = 24  # pairs of blocks
    patch_embed_depth: int = 24  # DINOv2's blocks


class _Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.activation = nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class _SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.LayerNorm(HEAD_WIDTH), nn.LayerNorm(HEAD_WIDTH)
        self.rotary = Rotary(width // HEAD_WIDTH, HEAD_WIDTH // 4)

    def forward(self, x: Tensor, rope: Tensor, attention: Attention, across: bool) -> Tensor:
        q, k, v = self.rotary(self.qkv(x), rope, self.q_norm, self.k_norm)
        batch = 1 if across else len(x)
        q, k, v = (part.reshape(batch, -1, *part.shape[2:]).transpose(1, 2) for part in (q, k, v))
        return self.proj(attention(q, k, v).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width: int, across: bool) -> None:
        super().__init__()
        self.across = across
        self.norm1, self.attn, self.ls1 = nn.LayerNorm(width), _SelfAttention(width), _Scale(width)
        self.norm2, self.mlp, self.ls2 = nn.LayerNorm(width), _Mlp(width), _Scale(width)

    def forward(self, x: Tensor, rope: Tensor, attention: Attention) -> Tensor:
        x = x.addcmul(self.ls1.gamma, self.attn(self.norm1(x), rope, attention, self.across))
        return x.addcmul(self.ls2.gamma, self.mlp(self.norm2(x)))


class Aggregator(nn.Module):
    """VG-LLM reads the second-to-last pair of blocks, so the last pair is never built."""

    def __init__(self, config: VGGTConfig) -> None:
        super().__init__()
        width, pairs = config.embed_dim, range(config.depth - 1)
        self.camera_token = nn.Parameter(torch.empty(1, 2, 1, width))
        self.register_token = nn.Parameter(torch.empty(1, 2, SPECIAL - 1, width))
        self.frame_blocks = nn.ModuleList(Block(width, across=False) for _ in pairs)
        self.global_blocks = nn.ModuleList(Block(width, across=True) for _ in pairs)

    def forward(
        self, patches: Tensor, columns: int, reference: int, retention: float, scored: bool
    ) -> Steps[Encoding]:
        """DINOv2's `patches` [F, P, C] to features [F, P, 2C]. `reference` is the origin's frame.

        Nothing else depends on the order of frames, so this equals moving that frame to the front.
        """
        slot = torch.ones(len(patches), dtype=torch.long, device=patches.device)
        slot[reference].zero_()
        special = torch.cat([self.camera_token, self.register_token], dim=2)[0, slot]
        x = torch.cat([special, patches], dim=1)
        rope = _rope(patches.shape[1], columns, patches.device)

        # Groups form on DINOv2's output, which has already seen every patch of the frame.
        groups = PatchGroups(x, retention, SPECIAL)
        rope = groups.typical(rope[None])
        y = means = groups.pool(x)
        attention, last = Attention(groups.size), Attention(groups.size, observe=True)
        for within, across in zip(self.frame_blocks, self.global_blocks, strict=True):
            local = within(y, rope, attention)
            yield
            y = across(local, rope, last if across is self.global_blocks[-1] else attention)
            yield
        seen = last.encoding(y, scored).map(groups.spread)
        features = torch.cat([groups.restore(x, means, each) for each in (local, y)], dim=-1)
        return Encoding(features, seen.key, seen.score).map(lambda x: x[:, SPECIAL:])


def _rope(patches: int, columns: int, device: torch.device) -> Tensor:
    """Cosines and signed sines, [SPECIAL + patches, 2, 64]: rows, then columns, counted from 1."""
    index = torch.arange(patches, device=device)
    position = torch.stack([index // columns, index % columns], dim=1) + 1
    position = torch.cat([position.new_zeros(SPECIAL, 2), position])
    quarter = HEAD_WIDTH // 4
    angle = position[..., None] * ROPE_BASE ** -(torch.arange(quarter, device=device) / quarter)
    angle = torch.cat([-angle, angle], dim=-1).flatten(1)
    return torch.stack([angle.cos(), angle.sin()], dim=1)
