"""Token ids and positions of a prompt whose frames are expanded and then merged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import ProcessorMixin


def own_template(model: str, **hub: Any) -> Any:
    """The processor's chat template, or None for the tokenizer's."""
    return ProcessorMixin.get_processor_dict(model, **hub)[0].get("chat_template")


def time_label(seconds: float) -> str:
    """As Qwen3-VL was told the time in training."""
    return f"<{seconds:.1f} seconds>"


class Clip(NamedTuple):
    """A video whose frames are packed in pairs."""

    times: tuple[float, ...]  # of each pair's middle
    step: float  # the seconds that a pair stands for


class Marker(NamedTuple):
    """The place in a message of one frame, or of one packed video."""

    frames: range  # those of the scenes that it stands for
    label: str = ""  # text that goes before it
    clip: Clip | None = None


@dataclass(frozen=True)
class FrameTokens:
    """The visual tokens of one frame."""

    token: int
    positions: Tensor  # [3, T], from the position at which it starts
    advance: int  # how much later what follows it starts

    @classmethod
    def of(cls, token: int, positions: Tensor) -> Self:
        return cls(token, positions, int(positions.max()) + 1)

    def __len__(self) -> int:
        return self.positions.shape[1]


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
    def of(cls, pieces: Sequence[int | FrameTokens]) -> Self:
        """From tokens of text, and blocks of visual ones."""
        rows = [
            (piece, 1, 1, 0)
            if isinstance(piece, int)
            else (piece.token, len(piece), piece.advance, 1)
            for piece in pieces
        ]
        ids, repeats, advance, is_block = torch.from_numpy(np.array(rows, np.int64)).T
        visual = is_block.bool().repeat_interleave(repeats)
        positions = (advance.cumsum(0) - advance).repeat_interleave(repeats).repeat(3, 1)
        blocks = [piece.positions for piece in pieces if isinstance(piece, FrameTokens)]
        positions[:, visual] += torch.cat(blocks, dim=1)
        return cls(ids.repeat_interleave(repeats), visual, positions, int(advance.sum()))

    def keep(self, kept: Tensor) -> Self:
        """Only the text and the `kept` visual tokens, all at their uncompressed positions."""
        stays = ~self.visual
        stays[self.visual.nonzero()[kept.cpu(), 0]] = True
        return type(self)(self.ids[stays], self.visual[stays], self.positions[:, stays], self.end)

    def segments(self, kept: Tensor, parts: list[tuple[int, str, Tensor]]) -> list[Segment]:
        """Those of `keep(kept)`. `parts` has each one's count of unmerged tokens, key and rows."""
        places = np.flatnonzero(self.visual.numpy())
        stays = ~self.visual.numpy()
        stays[places[kept.numpy()]] = True
        # A frame's first token has the text's position on the axis of rows, in a video too.
        positions = np.append(self.positions.numpy(), [[self.end]] * 3, axis=1)
        starts, first = stays.cumsum() - stays, 0
        segments = []
        for count, key, rows in parts:
            start, stop = places[first], places[first + count - 1] + 1
            own = np.full((3, stays[start:stop].sum() + 1), positions[1, stop])
            own[:, :-1] = positions[:, start:stop][:, stays[start:stop]]
            relative = torch.from_numpy(own - positions[1, start])
            visual = torch.from_numpy(self.visual.numpy()[start:stop][stays[start:stop]])
            segments.append(Segment(int(starts[start]), visual, relative, rows, key))
            first += count
        return segments
