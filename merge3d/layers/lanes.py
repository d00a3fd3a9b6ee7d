"""Work that a GPU does beside the tower, on a stream of its own. Other devices do it in turn."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from merge3d.layers.steps import Steps, T


class Lane:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def entered(self) -> Any:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def run(self, steps: Steps[T]) -> Steps[T]:
        """The same steps. They may read only weights, and what they have put on the device."""
        while True:
            try:
                with self.entered():
                    next(steps)
            except StopIteration as done:
                return done.value
            yield

    def follow(self) -> None:
        """What the lane does from now on comes after what the caller has launched so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def hand_over(self, results: Iterable[Tensor]) -> None:
        """The caller may use these from now on."""
        if self._stream:
            callers = torch.cuda.current_stream(self._device)
            callers.wait_stream(self._stream)
            for result in results:
                result.record_stream(callers)  # or the lane could reuse its memory too soon


class Aside:
    """Runs one call at a time in a lane, from a thread, so that the call may wait for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._lane, self._thread = Lane(device), ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    def start(self, call: Callable[[], None]) -> None:
        def in_lane() -> None:
            with torch.inference_mode(), self._lane.entered():
                call()

        self.wait()
        self._lane.follow()
        self._running = self._thread.submit(in_lane)

    def wait(self) -> None:
        """Raises what the call raised."""
        running, self._running = self._running, None
        if running:
            running.result()
