"""What the encoders tell the merge about each token."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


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
