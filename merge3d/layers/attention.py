"""Fused attention that can also report keys and scores, and that weighs merged patches by size."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from merge3d.layers.encoding import Encoding
from merge3d.layers.later import Later
from merge3d.layers.linear import dot_rows

IMPLEMENTATION = "merge3d"
"""The `attn_implementation` under which transformers' layers call the active `Attention`."""

_active = threading.local()
CHANNEL_STEP = 8  # the flash kernel takes widths that are multiples of this
# cuDNN's kernel is twice as fast, but takes 0.1 s to prepare each new shape. Frames come in many
# shapes and numbers, so only attention across a scene repays that.
CUDNN_TOKENS = 4096
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Attention:
    """Attention over tokens that each stand for `size` patches."""

    size: Tensor | None = None  # [B, T]
    observe: bool = False  # keep this call's queries and keys for `encoding`
    seen: tuple[Tensor, ...] = ()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All of [B, heads, T, width]. Returns [B, T, heads, width]."""
        if self.observe:
            self.seen = q, k
        with sdpa_kernel(_ANY_SHAPE) if q.is_cuda and q.shape[2] < CUDNN_TOKENS else nullcontext():
            if self.size is None:
                return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
            bias = self.size.log().to(q.dtype).view(q.shape[0], 1, 1, -1)
            weighted = F.scaled_dot_product_attention if q.is_cpu else biased_by_a_channel
            return weighted(q, k, v, bias).transpose(1, 2)

    def encoding(self, features: Tensor, scored: bool | Literal["later"]) -> Encoding:
        """The observed call's keys and, if `scored`, its scores, shaped like `features`."""
        q, k = self.seen
        shape, size = features.shape[:-1], self.size
        later = Later(lambda: received(q, k, size).view(shape), q.nbytes + k.nbytes)
        score = later if scored == "later" else later.get() if scored else None
        return Encoding(features, k.mean(1, dtype=torch.float32).view(*shape, -1), score)

    def within(self, layer: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Run one of transformers' layers with this attention."""
        _active.attention = self
        try:
            return layer(*inputs)
        finally:
            del _active.attention


def biased_by_a_channel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attention with `bias` [B, 1, 1, T] on its logits. The flash kernel takes no mask."""
    width = q.shape[-1]
    channel = F.pad(bias.mT * width**0.5, (0, CHANNEL_STEP - 1)).expand(-1, k.shape[1], -1, -1)
    q, v = F.pad(q, (0, CHANNEL_STEP), value=1), F.pad(v, (0, CHANNEL_STEP))
    mixed = F.scaled_dot_product_attention(q, torch.cat([k, channel], -1), v, scale=width**-0.5)
    return mixed[..., :width]


def received(q: Tensor, k: Tensor, size: Tensor | None = None) -> Tensor:
    """The attention map's mean over heads and queries, per patch, as [B, T] in float32.

    The map is visited a few rows at a time, so memory is linear in T. Its logits are float32, as
    they are inside the fused kernel: rounding one of 30 to bfloat16 moves its weight by up to 6%.
    """
    batch, heads, length, width = q.shape
    grouped = size is not None
    size = q.new_ones(batch, length, dtype=torch.float32) if size is None else size.view(batch, -1)
    q, k = q.flatten(0, 1), k.flatten(0, 1)
    weight = size.repeat_interleave(heads, dim=0)[:, None]  # [B heads, 1, T]
    total = torch.zeros_like(weight)
    # A CPU wants one head's tile in its cache; a GPU wants few, large launches.
    maps, tile = (1, 2**19) if q.is_cpu else (len(q), 2**27)
    rows = max(1, tile // (maps * length))
    for first in range(0, len(q), maps):
        some = slice(first, first + maps)
        keys, bias = k[some].float().contiguous(), weight[some].log()
        for start in range(0, length, rows):
            queries = q[some, start : start + rows].float() * width**-0.5
            logits = dot_rows(queries[0], keys[0])[None] if q.is_cpu else queries @ keys.mT
            logits = logits.add_(bias) if grouped else logits
            total[some] += weight[some, :, start : start + rows] @ logits.softmax(-1)
    return total.view(batch, heads, length).mean(1) / (size * size.sum(1, keepdim=True))


def _from_transformers(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    return _active.attention(q, k, v), None


AttentionInterface.register(IMPLEMENTATION, _from_transformers)
