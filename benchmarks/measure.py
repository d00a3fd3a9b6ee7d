"""Time and peak memory of a call, on a CPU (Linux) or a GPU."""

import ctypes
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

MB = 2**20


class Cost(NamedTuple):
    seconds: float
    extra_mb: float  # the peak, over what was held before the call


def compare(
    calls: Mapping[str, Callable[[], object]], device: torch.device, repeats: int
) -> dict[str, Cost]:
    """Median time and greatest memory. The calls take turns, so that noise hits all alike."""
    if device.type == "cuda":
        for call in calls.values():
            call()
    costs = [{name: _once(call, device) for name, call in calls.items()} for _ in range(repeats)]
    return {
        name: Cost(median(c[name].seconds for c in costs), max(c[name].extra_mb for c in costs))
        for name in calls
    }


def reset_peak(pid: int | str = "self") -> float:
    """Restart a process's record of its peak resident memory. Returns the present value in MB."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_mb(pid)


def peak_mb(pid: int | str = "self") -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _once(call: Callable[[], object], device: torch.device) -> Cost:
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        call()
        torch.cuda.synchronize()
        return Cost(time.perf_counter() - start, (torch.cuda.max_memory_allocated() - before) / MB)
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier would hide the call's own
    held, start = reset_peak(), time.perf_counter()
    call()
    return Cost(time.perf_counter() - start, peak_mb() - held)
