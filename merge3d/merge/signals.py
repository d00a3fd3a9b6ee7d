"""What the encoders tell the merge about each token."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from merge3d.layers.encoding import Tensors


@dataclass(frozen=True)
class Signals(Tensors):
    """A scene's N tokens, in the order frame, row, column."""

    fused: Tensor  # [N, D]: what the language model reads
    score_2d: Any  # [N]. Inside the server it may be a `Later`, since few methods read it
    key_2d: Tensor  # [N, head width]
    features_3d: Tensor  # [N, geometry width]; no channels where nothing asked for a guide
    score_3d: Tensor | None  # [N]; may be left out, but for visionzip-3d
    key_3d: Tensor  # [N, head width]
    places: Tensor | None = None  # [N, 3] in metres. If measured, they stand for `features_3d`
    shares: Tensor | None = None  # [N]: of its frame's patches, what the tower saw, if not all

    def holds(self, geometry: bool, scores: bool) -> bool:
        return (self.features_3d.numel() > 0 or not geometry) and (
            self.score_3d is not None or not scores
        )
