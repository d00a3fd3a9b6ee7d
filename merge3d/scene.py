"""Frames at a backbone's size, and the scene that they make together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Self

import torch
from torch import Tensor

from merge3d.terms import Fit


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
    pixels: Tensor  # [F, 3, H, W], uint8
    digests: tuple[str, ...]  # per frame: equal exactly when the rows of `pixels` are

    @property
    def height(self) -> int:
        return self.pixels.shape[2]

    @classmethod
    def of(cls, frames: Sequence[Frame], fit: Fit = "pad") -> Self:
        """Frames of one width. Lower ones are centred on white, as VGGT pads its own inputs."""
        if fit == "crop":
            frames = [frame.cropped or frame for frame in frames]
        height = common_height(frames)
        shape = (len(frames), 3, height, frames[0].pixels.shape[2])
        pixels = torch.empty(shape, dtype=torch.uint8)
        # NumPy copies on this thread; PyTorch would wake a thread pool beside the engine's.
        for canvas, frame in zip(pixels.numpy(), frames, strict=True):
            top = (height - frame.pixels.shape[1]) // 2
            bottom = top + frame.pixels.shape[1]
            canvas[:, :top] = canvas[:, bottom:] = 255
            canvas[:, top:bottom] = frame.pixels.numpy()
        return cls(pixels, tuple(f"{frame.digest}:{height}" for frame in frames))


def common_height(frames: Sequence[Frame]) -> int:
    return max(frame.pixels.shape[1] for frame in frames)
