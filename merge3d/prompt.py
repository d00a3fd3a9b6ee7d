"""Token ids and positions of a prompt whose frames are expanded and then merged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import ProcessorMixin


def own_template(model: str, **hub: Any) -> Any:
    """The processor's chat template, or None for the tokenizer's."""
    return ProcessorMixin.get_processor_dict(model, **hub)[0].get("chat_template")


@dataclass(frozen=True)
class Segment:
    """Frames whose tokens depend on each other, in a merged prompt.

    It runs from the first frame's place to the last one's, with the text between them, even where
    those frames keep no token: the positions there have moved.
    """

    start: int  # in the prompt's ids
    visual: Tensor  # [length]: True at its rows
    positions: Tensor  # [3, length + 1], from its unmerged start. The last is the next token's
    rows: Tensor  # [K, D]
    key: str  # equal for segments with the same rows


@dataclass(frozen=True)
class Prompt:
    ids: Tensor  # [L]
    visual: Tensor  # [L]: True at the frames' tokens
    positions: Tensor  # [3, L]: M-RoPE's time, row and column; equal axes make plain RoPE
    end: int  # the position of whatever follows

    @classmethod
    def expand(cls, ids: Tensor, frame_id: int, frames: Sequence[Tensor]) -> Self:
        """Replace each `frame_id` in `ids` by a frame's tokens, at its positions [3, T]."""
        is_frame, repeats, advance = ids == frame_id, torch.ones_like(ids), torch.ones_like(ids)
        repeats[is_frame] = torch.tensor([frame.shape[1] for frame in frames])
        advance[is_frame] = torch.stack([frame.max() + 1 for frame in frames])
        visual = is_frame.repeat_interleave(repeats)
        positions = (advance.cumsum(0) - advance).repeat_interleave(repeats).repeat(3, 1)
        positions[:, visual] += torch.cat(list(frames), dim=1)
        return cls(ids.repeat_interleave(repeats), visual, positions, int(advance.sum()))

    def keep(self, kept: Tensor) -> Self:
        """Only the text and the `kept` visual tokens, all at their uncompressed positions."""
        stays = ~self.visual
        stays[self.visual.nonzero()[kept.cpu(), 0]] = True
        return type(self)(self.ids[stays], self.visual[stays], self.positions[:, stays], self.end)

    def segments(self, kept: Tensor, parts: list[tuple[int, str, Tensor]]) -> list[Segment]:
        """Those of `keep(kept)`. `parts` has each one's count of unmerged tokens, key and rows."""
        places = self.visual.nonzero()[:, 0]
        stays = ~self.visual
        stays[places[kept]] = True
        segments = []
        for own, (_, key, rows) in zip(places.split([n for n, _, _ in parts]), parts, strict=True):
            span = slice(int(own[0]), int(own[-1]) + 1)
            positions = self.positions[:, span] - self.positions[0, span.start]
            following = (positions.max() + 1).expand(3, 1)
            positions = torch.cat([positions[:, stays[span]], following], dim=1)
            visual = self.visual[span][stays[span]]
            start = int(stays[: span.start].sum())
            segments.append(Segment(start, visual, positions, rows, key))
        return segments
