"""Whether the server is answering anybody, for work that should wait until it is not."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 0.5  # one request often follows another at once


class Activity:
    def __init__(self) -> None:
        self.busy, self.idle = asyncio.Event(), asyncio.Event()
        self.idle.set()
        self._requests = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def request(self) -> Iterator[None]:
        self._requests += 1
        if self._timer:
            self._timer.cancel()
        self.busy.set()
        self.idle.clear()
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self.busy.clear()
                self._timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, self.idle.set)
