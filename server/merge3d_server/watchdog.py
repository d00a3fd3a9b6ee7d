"""No process hangs unnoticed, or outlives the server."""

import ctypes
import multiprocessing
import os
import signal
from contextlib import suppress

import psutil

TICK_SECONDS = 1
IDLE_SHARE = 0.02  # of a core. A process that uses less is waiting, and not working
BUSY_FACTOR = 20  # one step on a CPU can take minutes, so a process at work gets this much longer
GPU_BUSY_FACTOR = 4  # an encoder's steps there are short, and waiting for a stuck GPU is work
_SET_PARENT_DEATH_SIGNAL = 1  # its number in linux/prctl.h


class Watchdog:
    """Tells a process that hangs from one that is only slow.

    Call `feed` at each sign of progress, and `hung` at each tick.
    Time is counted in ticks, so a pause of the whole machine or container is no hang.
    """

    def __init__(self, seconds: int, on_gpu: bool = False) -> None:
        self._busy_factor = GPU_BUSY_FACTOR if on_gpu else BUSY_FACTOR
        self._limit = seconds / TICK_SECONDS
        self._silent = 0  # ticks with no progress
        self._idle = 0  # the last of those, with no work either
        self._cpu_seconds = 0.0

    def feed(self) -> None:
        self._silent = self._idle = 0

    def hung(self, processes: list[psutil.Process], may_wait: bool = False) -> bool:
        """Processes that `may_wait`, as for a disk, get as long as those that work."""
        before, self._cpu_seconds = self._cpu_seconds, _cpu_seconds(processes)
        working = self._cpu_seconds - before > IDLE_SHARE * TICK_SECONDS * len(processes)
        self._silent += 1
        self._idle = 0 if working or may_wait else self._idle + 1
        return (
            self._idle > self._limit
            or self._silent > (BUSY_FACTOR if may_wait else self._busy_factor) * self._limit
        )


def with_descendants(pid: int | None) -> list[psutil.Process]:
    """A process that waits for its workers, or for a compiler, is at work too."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def end_with_parent() -> None:
    """Have the kernel kill this process of the engine's when the one that started it dies."""
    parent = multiprocessing.parent_process()
    if not parent:
        return
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent.pid:  # it has died already
        os._exit(1)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total
