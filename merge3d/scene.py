"""Frames at a backbone's size, and the scene that they make together."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.groups import kept_count

Shape = tuple[int, int]
"""Height and width in pixels, or rows and columns of tokens."""


@dataclass
class Frame:
    # The whole view in uint8: [3, H, W], or [6, H, W] for two frames of a video. In memory, a
    # pixel's channels lie together, as decoders give them: parting them takes longer than decoding.
    pixels: Tensor
    cropped: "Frame | None" = None  # what `fit="crop"` shows, where that differs
    # Left, top, width and height of the whole view in `pixels`, if it is padded or cropped.
    window: tuple[float, float, float, float] | None = None
    cloud: np.ndarray | None = None  # [h, w, 3]: measured world points, evenly over the view
    time: float | None = None  # seconds into a video
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        interleaved = self.pixels.permute(1, 2, 0).contiguous()
        self.pixels = interleaved.permute(2, 0, 1)
        self.digest = sha256(interleaved.numpy().data.cast("B")).hexdigest()

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (self.cropped.nbytes if self.cropped else 0)

    def token_points(self, cloud: np.ndarray, shape: Shape, cell: int) -> np.ndarray:
        """[T, 3]: the mean of `cloud` under each token once padded to `shape`, or else NaN."""
        left, top, width, height = self.window or (0, 0, *self.pixels.shape[:0:-1])
        top += (shape[0] - self.pixels.shape[1]) // 2
        rows, columns = shape[0] // cell, shape[1] // cell
        row = (top + (np.arange(len(cloud))[:, None] + 0.5) * height / len(cloud)) // cell
        column = (left + (np.arange(cloud.shape[1]) + 0.5) * width / cloud.shape[1]) // cell
        inside = (row >= 0) & (row < rows) & (column < columns) & ~np.isnan(cloud[..., 0])
        token = (row * columns + column)[inside].astype(int)
        count, *sums = (np.bincount(token, x, rows * columns) for x in (None, *cloud[inside].T))
        return np.stack(sums, axis=1) / np.where(count, count, np.nan)[:, None]


@dataclass(frozen=True)
class Scene:
    views: tuple[Tensor, ...]  # each is a `Frame.pixels`, no higher than its shape
    digests: tuple[str, ...]  # per frame: equal exactly when `pixels` are
    shapes: tuple[Shape, ...]
    cell: int  # pixels along one side of a token
    points: Tensor | None = None  # [N, 3]: each token's place in the world; NaN if unmeasured
    keyframes: tuple[int, ...] = ()  # where it is known, which of a capture's frames these are
    whole: int = 0  # how many frames at its end the towers see in full, and no merge touches

    @cached_property
    def grids(self) -> list[Shape]:
        return [(height // self.cell, width // self.cell) for height, width in self.shapes]

    @cached_property
    def pixel_shapes(self) -> list[tuple[int, int, int]]:
        return [(len(view), *shape) for view, shape in zip(self.views, self.shapes, strict=True)]

    @cached_property
    def tokens(self) -> int:
        """N, before merging."""
        return sum(rows * columns for rows, columns in self.grids)

    @cached_property
    def whole_tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids[len(self.grids) - self.whole :])

    def __add__(self, more: "Scene") -> "Scene":
        """The pixels of both."""
        views, digests = self.views + more.views, self.digests + more.digests
        return Scene(views, digests, self.shapes + more.shapes, self.cell)

    def kept_tokens(self, retention: float) -> int:
        """K."""
        return kept_count(self.tokens - self.whole_tokens, retention) + self.whole_tokens

    @cached_property
    def key(self) -> tuple[str, ...]:
        """Equal for scenes with the same pixels, depth and poses."""
        places = b"" if self.points is None else self.points.numpy().tobytes()
        return *self.digests, sha256(places).hexdigest(), str(self.whole)

    def pixels(self, index: int) -> Tensor:
        """A frame as the encoders see it. A low one is centred on white, as VGGT pads its own."""
        view = self.views[index]
        spare = self.shapes[index][0] - view.shape[1]
        return F.pad(view, (0, 0, spare // 2, spare - spare // 2), value=255) if spare else view
