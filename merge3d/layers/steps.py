"""Work that pauses between layers, so that a queue can put other work first or drop it."""

from collections.abc import Generator
from typing import TypeVar

import torch

T = TypeVar("T")
Steps = Generator[None, None, T]


@torch.inference_mode()
def finish(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return done.value
