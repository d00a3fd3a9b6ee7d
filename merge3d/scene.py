"""Frames at a backbone's size, and the scene that they make together."""

from dataclasses import dataclass, field
from hashlib import sha256

from torch import Tensor
from torch.nn import functional as F


@dataclass
class Frame:
    pixels: Tensor  # [3, H, W], uint8: the whole view
    cropped: "Frame | None" = None  # what `fit="crop"` shows, where that differs
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        self.pixels = self.pixels.contiguous()
        self.digest = sha256(self.pixels.numpy().data.cast("B")).hexdigest()

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (self.cropped.nbytes if self.cropped else 0)


@dataclass(frozen=True)
class Scene:
    views: tuple[Tensor, ...]  # each [3, at most `height`, W], uint8
    digests: tuple[str, ...]  # per frame: equal exactly when `pixels` are
    height: int
    grid: tuple[int, int]  # rows and columns of tokens in each frame

    @property
    def tokens(self) -> int:
        """N, before merging."""
        return len(self.views) * self.grid[0] * self.grid[1]

    def pixels(self, index: int) -> Tensor:
        """A frame as the encoders see it. A low one is centred on white, as VGGT pads its own."""
        spare = self.height - self.views[index].shape[1]
        return F.pad(self.views[index], (0, 0, spare // 2, spare - spare // 2), value=255)
