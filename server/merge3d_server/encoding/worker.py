"""The API process's end of one encoder process, from its start to its death."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from merge3d.encoder import Merged
from merge3d.meter import Report
from merge3d_server.encoding import wire
from merge3d_server.encoding.buffers import borrow

REMEMBERED_FRAMES = 2**14


class EncoderError(RuntimeError):
    """An encoder process has stopped. The request may well succeed if it is sent again."""


class Worker:
    def __init__(self, setup: wire.Setup, report: Report, died: Callable[["Worker"], None]) -> None:
        self.setup, self._report, self._died = setup, report, died
        self.ready = Future[wire.Ready]()
        self.jobs: dict[int, tuple[wire.Job, Future[Merged]]] = {}
        self.seen = LRUCache[tuple[str, float], bool](REMEMBERED_FRAMES)
        self.cache_bytes = 0.0
        self._error: EncoderError | None = None

        (ours, theirs), (self._loans, lender) = socket.socketpair(), socket.socketpair()
        with ours, theirs, lender:
            ends = theirs.fileno(), lender.fileno()
            # In a session of its own, so that Ctrl-C leaves it to finish the open requests.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", *map(str, ends)],
                pass_fds=ends,
                start_new_session=True,
                env=os.environ | {"GOMP_SPINCOUNT": "0"},  # an idle thread leaves its core at once
            )
            self._from, self._to = ours.makefile("rb"), ours.makefile("wb")
        self._sender = ThreadPoolExecutor(1)
        self._send(setup)
        threading.Thread(target=self._listen, daemon=True).start()

    def submit(self, job: wire.Job) -> Future[Merged]:
        """Cancelling the future stops the work."""

        def forget(future: Future[Merged]) -> None:
            del self.jobs[job.number]
            if future.cancelled():
                self._send(wire.Cancel(job.number))

        future = Future[Merged]()
        self.jobs[job.number] = job, future
        future.add_done_callback(forget)
        self._send(job)
        if self._error:  # it died before `_listen` could see this job
            _settle(future.set_exception, self._error)
        return future

    def _send(self, message: object) -> None:
        self._sender.submit(wire.send, self._to, message)  # `_listen` notices a broken link

    def _listen(self) -> None:
        try:
            with self._loans, suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    self._receive(pickle.load(self._from))
        finally:
            self.process.kill()
            self._error = EncoderError(
                f"the encoder on {self.setup.device} stopped with exit code {self.process.wait()}"
            )
            _settle(self.ready.set_exception, self._error)
            self._died(self)  # first, so that a client who tries again finds the next process
            for _, future in list(self.jobs.values()):
                _settle(future.set_exception, self._error)

    def _receive(self, message: object) -> None:
        match message:
            case wire.Ready():
                self.ready.set_result(message)
            case wire.Done(number, merged):
                tokens = borrow(self._loans, merged.tokens)
                if found := self.jobs.get(number):
                    _settle(found[1].set_result, Merged(tokens, merged.plan))
            case wire.Measured("cache_bytes", amount):
                self.cache_bytes = amount
            case wire.Measured(name, amount):
                self._report(name, amount)


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # it was cancelled or settled meanwhile
        setter(outcome)
