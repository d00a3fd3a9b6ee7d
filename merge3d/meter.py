"""Counts and times, reported by name to whoever listens."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from merge3d.layers.steps import Steps, T

Report = Callable[[str, float], object]
"""Takes an event and how often it happened, or a stage and its seconds."""


def ignore(name: str, amount: float) -> None:
    pass


class StageTimer:
    """A device's time in each stage. A GPU stamps its own stream, so no step waits for it."""

    def __init__(self, device: torch.device, report: Report) -> None:
        self._device, self._report = device, report
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def add(self, stage: str, start: Any) -> None:
        self._spans[stage].append((start, self.now()))

    def timed(self, stage: str, steps: Steps[T]) -> Steps[T]:
        """The same steps. The pauses between them do not count."""
        while True:
            start = self.now()
            try:
                next(steps)
            except StopIteration as done:
                return done.value
            finally:
                self.add(stage, start)
            yield

    def flush(self, wait: bool = False) -> None:
        """Report each stage that the device has finished, or `wait` until that is all of them."""
        on_gpu = self._device.type == "cuda"
        for stage, spans in list(self._spans.items()):
            if on_gpu and wait:
                spans[-1][1].synchronize()
            if not on_gpu or spans[-1][1].query():
                del self._spans[stage]
                seconds = (a.elapsed_time(b) / 1000 if on_gpu else b - a for a, b in spans)
                self._report(stage, sum(seconds))
