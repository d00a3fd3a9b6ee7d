"""Running totals: events by name, and seconds by stage."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class Stats:
    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._totals: dict[str, float] = {}
        self._lock = threading.Lock()

    def add(self, name: str, amount: float = 1) -> None:
        with self._lock:
            self._totals[name] = self._totals.get(name, 0) + amount

    def totals(self) -> dict[str, float]:
        with self._lock:
            return dict(self._totals)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self.add(f"seconds:{stage}", time.perf_counter() - start)

    def timed_items(self, stage: str, items: Iterator[T]) -> Iterator[T]:
        """Count the time spent producing the items, but not the time spent using them."""
        while True:
            with self.timed(stage):
                item = next(items, None)
            if item is None:
                return
            yield item
