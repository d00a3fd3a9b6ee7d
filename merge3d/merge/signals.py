"""What the encoders tell the merge about each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Encoding:
    """One encoder's view of some tokens. Score and key come from its last block in use."""

    features: Tensor  # [..., D]
    key: Tensor  # [..., head width]: the attention key, averaged over heads
    score: Tensor | None  # [...]: the attention received, averaged over heads and queries

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.features, self.key, self.score) if x is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        score = None if self.score is None else change(self.score)
        return type(self)(change(self.features), change(self.key), score)

    @classmethod
    def cat(cls, parts: Sequence["Encoding"]) -> Self:
        scores = [part.score for part in parts if part.score is not None]
        return cls(
            torch.cat([part.features for part in parts]),
            torch.cat([part.key for part in parts]),
            torch.cat(scores) if scores else None,
        )


@dataclass(frozen=True)
class Signals:
    """A scene's N tokens, in the order frame, row, column."""

    fused: Tensor  # [N, D]: what the language model reads
    score_2d: Tensor  # [N]
    key_2d: Tensor  # [N, head width]
    features_3d: Tensor  # [N, geometry width]
    score_3d: Tensor | None  # [N]; computed only for visionzip-3d
    key_3d: Tensor  # [N, head width]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in vars(self).values() if x is not None)

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{k: x.to(device) for k, x in vars(self).items() if x is not None})
