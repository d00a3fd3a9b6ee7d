"""Token ids and positions of a prompt whose frames are expanded and then merged."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Prompt:
    ids: Tensor  # [L]
    visual: Tensor  # [L]: True at the frames' tokens
    positions: Tensor  # [3, L]: M-RoPE's time, row and column; equal axes make plain RoPE
    end: int  # the position of whatever follows

    @classmethod
    def expand(cls, ids: Tensor, frame_id: int, frame_positions: Tensor) -> Self:
        """Replace each `frame_id` in `ids` by a frame's tokens, at `frame_positions` [3, T]."""
        is_frame = ids == frame_id
        repeats = torch.where(is_frame, frame_positions.shape[1], 1)
        advance = torch.where(is_frame, frame_positions.max() + 1, 1)
        visual = is_frame.repeat_interleave(repeats)
        positions = (advance.cumsum(0) - advance).repeat_interleave(repeats).repeat(3, 1)
        positions[:, visual] += frame_positions.repeat(1, int(is_frame.sum()))
        return cls(ids.repeat_interleave(repeats), visual, positions, int(advance.sum()))

    def keep(self, kept: Tensor) -> Self:
        """Only the text and the `kept` visual tokens, all at their uncompressed positions."""
        stays = ~self.visual
        stays[self.visual.nonzero()[kept.cpu(), 0]] = True
        return type(self)(self.ids[stays], self.visual[stays], self.positions[:, stays], self.end)
