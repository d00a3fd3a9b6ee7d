"""Rotary positions on queries and keys: the one part of the encoders that is worth compiling.

On a GPU its dozen passes over memory take a third of an encoder's time. Compiling whole blocks
would gain little more, and take minutes.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


class Rotary:
    """Channels turn in pairs that lie `span` apart."""

    def __init__(self, heads: int, span: int) -> None:
        self._heads, self._span = heads, span
        self._backend: object = None

    def compile(self, backend: object) -> None:
        self._backend = backend

    def __call__(self, qkv: Tensor, rope: Tensor, *norms: nn.Module) -> tuple[Tensor, ...]:
        """[F, T, 3 C] to queries, keys and values of [F, T, heads, width].

        `rope` [F or 1, T, 2, width] holds cosines, and sines that are negated for a pair's first.
        Queries and keys first pass through their `norms`, if there are any.
        """
        qkv = qkv.unflatten(-1, (3, self._heads, -1))
        rows, rope, turn = qkv.flatten(0, 1), rope.flatten(0, 1), _turn
        if self._backend:  # one graph serves any number of frames and patches
            turn = _compiled(self._backend)
            for each in (rows, rope):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        turned = turn(rows, rope, self._span, norms)
        return *(x.unflatten(0, qkv.shape[:2]) for x in turned), qkv[:, :, 2]


@cache
def _compiled(backend: Any) -> Any:
    return torch.compile(_turn, backend=backend, dynamic=False)


def _turn(qkv: Tensor, rope: Tensor, span: int, norms: tuple[nn.Module, ...]) -> list[Tensor]:
    cos, sin = rope[torch.arange(len(qkv), device=qkv.device) % len(rope), :, None].unbind(1)
    turned = []
    for index, x in enumerate((qkv[:, 0], qkv[:, 1])):
        x = norms[index](x.float()) if norms else x
        partner = x.unflatten(-1, (-1, 2, span)).flip(-2).flatten(-3)
        turned.append(torch.addcmul(x * cos, partner, sin).to(qkv.dtype))
    return turned
