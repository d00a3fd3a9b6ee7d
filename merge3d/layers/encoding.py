"""What goes into an encoder, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from merge3d.layers.later import changed


@dataclass(frozen=True)
class Tensors:
    """A record whose fields are tensors, `Later`s or None."""

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in vars(self).values() if x is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self, **{k: changed(x, change) for k, x in vars(self).items() if x is not None}
        )

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda x: x.to(device))


@dataclass(frozen=True)
class Encoding(Tensors):
    """One encoder's view of some tokens. Score and key come from its last block in use."""

    features: Tensor  # [..., D]
    key: Tensor  # [..., head width]: the attention key, averaged over heads
    score: Any  # [...]: the mean attention received. A tensor, a `Later` or None


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """A plain copy from the host would first wait for all of a GPU's work."""
    pin = x.is_cpu and device.type == "cuda"
    return (x.pin_memory() if pin else x).to(device, non_blocking=True)


def stack_frames(frames: Sequence[Tensor]) -> Tensor:
    """[F, C, H, W], with each pixel's channels still together."""
    if len(frames) == 1:
        return frames[0][None]
    return torch.stack([frame.permute(1, 2, 0) for frame in frames]).permute(0, 3, 1, 2)


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """[..., 3, H, W]. It copies nothing from the host, which a CUDA graph could not repeat."""
    x = pixels / 255
    for channel, (shift, scale) in enumerate(zip(mean, std, strict=True)):
        x[..., channel, :, :].sub_(shift).div_(scale)
    return x


def pool_patches(x: Tensor, columns: int, unit: int) -> Tensor:
    """Average each `unit` x `unit` square: [F, rows * columns, ...] to [F, T, ...]."""
    grid = x.reshape(len(x), -1, columns, x[0, 0].numel()).permute(0, 3, 1, 2)
    pooled = F.avg_pool2d(grid, unit).permute(0, 2, 3, 1)
    return pooled.reshape(len(x), -1, *x.shape[2:])
