"""glibc's allocator, set so that memory is reused quickly and still levels off."""

import ctypes
import gc
import os

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # their numbers in malloc.h
# Without these glibc hands each frame and activation back to the kernel, and faults it in again.
VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


def keep_freed_memory() -> None:
    """In this process, and in those that it starts."""
    options = _MMAP_THRESHOLD, _TRIM_THRESHOLD
    for option, (name, value) in zip(options, VARIABLES.items(), strict=True):
        _LIBC.mallopt(option, int(os.environ.setdefault(name, value)))


def share_one_heap() -> None:
    """Call this before any thread starts. Each would keep a heap as large as its largest task."""
    _LIBC.mallopt(_ARENA_MAX, int(os.environ.get("MALLOC_ARENA_MAX", 1)))


def release_freed_memory() -> None:
    gc.collect()  # an exception's frames hold on to what they read
    _LIBC.malloc_trim(0)
