"""The API process's end of one encoder process, from its start to its death."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from merge3d.encoder import Merged
from merge3d.meter import Report
from merge3d_server.encoding import wire
from merge3d_server.encoding.buffers import borrow
from merge3d_server.watchdog import TICK_SECONDS, Watchdog, with_descendants

REMEMBERED_FRAMES = 2**14
# An idle thread leaves its core at once, in GNU's OpenMP and in Intel's.
NO_SPINNING = {"GOMP_SPINCOUNT": "0", "KMP_BLOCKTIME": "0"}


class EncoderError(RuntimeError):
    """An encoder has failed or stopped. The request may well succeed if it is sent again."""


class EncoderHandle:
    def __init__(
        self,
        setup: wire.Setup,
        report: Report,
        died: Callable[["EncoderHandle"], None],
        first: bool,
    ) -> None:
        """The `first` on its device may have to download the weights, which takes any time."""
        self._first = first
        self.setup, self._report, self._died = setup, report, died
        self.ready = Future[wire.Ready]()
        self.jobs: dict[int, tuple[wire.Job | wire.IndexJob, Future[Any]]] = {}
        self.seen = LRUCache[tuple[str, float], bool](REMEMBERED_FRAMES)
        self.cache_bytes = 0.0
        self._error: EncoderError | None = None
        self._watchdog = Watchdog(setup.hang_seconds, on_gpu=setup.device.type == "cuda")
        self._hung = False

        (ours, theirs), (self._loans, lender) = socket.socketpair(), socket.socketpair()
        with ours, theirs, lender:
            ends = theirs.fileno(), lender.fileno()
            # In a session of its own, so that Ctrl-C leaves it to finish the open requests.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", *map(str, ends)],
                pass_fds=ends,
                start_new_session=True,
                env=os.environ | NO_SPINNING,
            )
            self._from, self._to = ours.makefile("rb"), ours.makefile("wb")
        self._sender = ThreadPoolExecutor(1)
        self.send(setup)
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._end_if_hung, daemon=True).start()

    def scene_jobs(self) -> list[tuple[wire.Job, Future[Any]]]:
        jobs = list(self.jobs.values())
        return [(job, future) for job, future in jobs if isinstance(job, wire.Job)]

    def submit(self, job: wire.Job | wire.IndexJob) -> Future[Any]:
        """Cancelling the future stops the work."""

        def forget(future: Future[Any]) -> None:
            del self.jobs[job.number]
            if future.cancelled():
                self.send(wire.Cancel(job.number))

        future = Future[Any]()
        self.jobs[job.number] = job, future
        future.add_done_callback(forget)
        self._sender.submit(self._send_job, job.number)
        if self._error:  # it died before `_listen` could see this job
            _settle(future.set_exception, self._error)
        return future

    def send(self, message: object) -> None:
        self._sender.submit(wire.send, self._to, message)  # `_listen` notices a broken link

    def _send_job(self, number: int) -> None:
        """Only now is it looked up, so a job that was abandoned meanwhile holds no frames."""
        if found := self.jobs.get(number):
            wire.send(self._to, found[0])

    def _end_if_hung(self) -> None:
        while self.process.returncode is None:
            time.sleep(TICK_SECONDS)
            if self._first and not self.ready.done():
                continue
            processes = with_descendants(self.process.pid)
            if self._watchdog.hung(processes, may_wait=not self.ready.done()):
                logging.error("merge3d: the encoder on %s hangs", self.setup.device)
                self._hung = True
                return self.process.kill()

    def _listen(self) -> None:
        try:
            with self._loans, suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    self._receive(pickle.load(self._from))
        finally:
            self.process.kill()
            code = self.process.wait()
            fate = "hung" if self._hung else f"stopped with exit code {code}"
            self._error = EncoderError(f"the encoder on {self.setup.device} {fate}")
            _settle(self.ready.set_exception, self._error)
            self._died(self)  # first, so that a client who tries again finds the next process
            for _, future in list(self.jobs.values()):
                _settle(future.set_exception, self._error)

    def _receive(self, message: object) -> None:
        self._watchdog.feed()
        match message:
            case wire.Ready():
                self.ready.set_result(message)
            case wire.Done(number, merged):
                tokens = borrow(self._loans, merged.tokens)
                if found := self.jobs.get(number):
                    _settle(found[1].set_result, Merged(tokens, merged.plan))
            case wire.Vectors(number, vectors):
                if found := self.jobs.get(number):
                    _settle(found[1].set_result, vectors)
            case wire.Failed(number, reason):
                if found := self.jobs.get(number):
                    _settle(found[1].set_exception, EncoderError(f"the encoder failed ({reason})"))
            case wire.Metric("cache_bytes", amount):
                self.cache_bytes = amount
            case wire.Metric(name, amount):
                self._report(name, amount)


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # it was cancelled or settled meanwhile
        setter(outcome)
