"""Positions that depend on the merge, which vLLM asks for before any encoder has run.

vLLM is told that every row of a scene sits at the scene's start. Each row then carries its own
offset in extra channels, through vLLM's encoder cache and chunking, to the step that uses it.
"""

from typing import Any

import torch
from torch import Tensor

DIGITS = 3  # per axis, in base 256: bfloat16 holds no larger integers exactly
CHANNELS = 3 * DIGITS


def base_positions(length: int, scenes: list[Any]) -> tuple[Tensor, int]:
    """A prompt's positions [3, length] without the offsets, and the shift of generated tokens."""
    positions, delta = torch.arange(length), 0
    for scene in scenes:  # one at most
        start, rows = scene.mm_position.offset, scene.mm_position.length
        delta = int(scene.data["span"].data) - rows
        positions[start : start + rows] = start
        positions[start + rows :] += delta
    return positions.repeat(3, 1), delta


def attach_offsets(rows: Tensor, offsets: Tensor) -> Tensor:
    """[L, D] and [3, L] to [L, D + CHANNELS]."""
    digits = offsets.T[..., None] // 256 ** torch.arange(DIGITS) % 256
    return torch.cat([rows, digits.flatten(1).to(rows)], dim=1)


class Offsets:
    """The offsets of the current step. The buffers never move, as CUDA graphs require."""

    def __init__(self, max_tokens: int) -> None:
        # One spare column keeps the strides that vLLM compiled its own positions with.
        self._offsets = torch.zeros(3, max_tokens + 1, dtype=torch.long)
        self._positions = torch.zeros_like(self._offsets)
        self._place = 256 ** torch.arange(DIGITS)

    def clear(self) -> None:
        self._offsets.zero_()

    def detach(self, rows: Tensor, is_scene: Tensor) -> Tensor:
        """Record the offsets of the scene rows in this step, and return the rows without them."""
        digits = rows[:, -CHANNELS:].long().unflatten(1, (3, DIGITS))
        self._offsets.T[: len(is_scene)][is_scene] = (digits * self._place).sum(-1)
        return rows[:, :-CHANNELS]

    def add_to(self, positions: Tensor) -> Tensor:
        count = positions.shape[-1]
        return self._positions[:, :count].copy_(positions + self._offsets[:, :count])
