"""What the API process and an encoder process tell each other, over a private socket."""

import pickle
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from merge3d.encoder import Merged
from merge3d.index.model import Inputs
from merge3d.merge.tuned import Merger
from merge3d.options import Options
from merge3d.scene import Scene


@dataclass(frozen=True)
class Setup:
    """The first message to an encoder."""

    model: str
    hub: dict[str, Any]  # keywords for the download
    config: PreTrainedConfig
    parts: dict[str, Any]  # keywords for the backbone
    merger: Merger | None
    device: torch.device
    dtype: torch.dtype
    threads: int  # at most
    cache_bytes: int
    max_frames: int
    compiled: bool  # by torch.compile
    batch: int  # frames in one pass
    hang_seconds: int
    index_model: str | None
    detector_model: str | None


@dataclass(frozen=True)
class Job:
    number: int
    scene: Scene
    options: Options
    background: bool = False  # nobody is waiting for it yet


@dataclass(frozen=True)
class Early:
    """Some frames of a `Job` that will follow with this number, and without their pixels."""

    number: int
    scene: Scene
    options: Options
    frames: int  # that the job will have
    background = False


@dataclass(frozen=True)
class IndexJob:
    number: int
    inputs: Inputs
    background: bool = False
    model: str = "index"  # or detector


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Ready:
    gpu_share: float  # of its card's memory, how much the encoder needs


@dataclass(frozen=True)
class Done:
    number: int
    merged: Merged


@dataclass(frozen=True)
class Vectors:
    number: int
    vectors: Tensor


@dataclass(frozen=True)
class Failed:
    number: int
    reason: str


@dataclass(frozen=True)
class Alive:
    """Sent between steps, and while there is nothing to do."""


@dataclass(frozen=True)
class Metric:
    name: str
    amount: float


def send(file: IO[bytes], message: object) -> None:
    """`pickle.load` receives it."""
    _Pickler(file, protocol=5).dump(message)
    file.flush()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's memory goes straight into the socket."""
        if type(value) is not Tensor or value.is_meta:  # a parameter comes back with its data
            return NotImplemented
        if value.ndim == 3 and not value.is_contiguous():
            return _frame, (value.permute(1, 2, 0).contiguous(),)
        return _tensor, (value.contiguous().view(torch.uint8).numpy(), value.dtype)


def _tensor(content: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(content).view(dtype) if content.size else torch.empty(0, dtype=dtype)


def _frame(interleaved: Tensor) -> Tensor:
    return interleaved.permute(2, 0, 1)
