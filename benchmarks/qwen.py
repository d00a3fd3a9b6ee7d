"""Qwen3-VL at its real dimensions with random weights, beside stock vLLM.

python -m benchmarks.qwen FRAMES [--size 2B]
"""

import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.footage import Footage
from benchmarks.interfaces import Chat, Request
from benchmarks.peers import stock_vllm
from merge3d.markdown import table
from merge3d_server.machine import cpu_dtype
from tests.support.qwen import SIZES, write_qwen
from tests.support.servers import MERGE3D, Server

CLIENTS, ANSWER_TOKENS = 8, 64
SETTINGS = [
    {"retention": 1.0},
    {"retention": 0.5},
    {"retention": 0.3},
    {"retention": 0.1},
    {"retention": 0.5, "encoder_retention": 0.375},
]
Files = Callable[[int], list[bytes]]
"""Gives so many unseen frames."""


def speed(
    folder: Path, size: str, files: Files, frames: int, repeats: int
) -> Iterator[dict[str, Any]]:
    """A GPU holds both servers at once. A CPU has one at a time, and only the first token."""
    write_qwen(folder, size)
    gpu, length = torch.cuda.is_available(), 320 * frames + 256
    dtype = "auto" if gpu else str(cpu_dtype()).removeprefix("torch.")
    flags = f"--max-model-len {length} --kv-cache-memory-bytes "
    if gpu:
        flags += f"{2**33} --gpu-memory-utilization 0.4 --max-num-seqs {CLIENTS}"
    else:
        flags += f"{2**18 * length} --enforce-eager"
    command = [MERGE3D, "serve", folder, "--dtype", dtype, "--max-frames", frames, *flags.split()]
    starts = [partial(stock_vllm, dtype, flags, folder), partial(Server, command, timeout=3600)]
    rivals: list[tuple[int, dict[str, float]]] = [(frames, {}), (max(1, frames // 2), {})]
    ours = [(frames, options) for options in (SETTINGS if gpu else SETTINGS[::4])]
    with ExitStack() as stack:
        started = [stack.push(start()) for start in starts * gpu]
        for server in started:
            server.wait()
        for index, runs in enumerate([rivals, ours]):
            with started[index] if gpu else starts[index]() as server:
                for shown, options in runs:
                    row: dict[str, Any] = {"system": "Merge3D" if options else "stock vLLM"}
                    row |= {"frames": shown} | dict.fromkeys(SETTINGS[-1], "") | options
                    yield row | _times(Chat(server, **options), files, shown, repeats, gpu)


def _times(ask: Chat, files: Files, frames: int, repeats: int, gpu: bool) -> dict[str, float]:
    ask(Request(files(frames if gpu else 1)))
    scenes = [files(frames) for _ in range(repeats)]
    runs = [
        [ask(Request(scene, text)).first_token for text in ("What?", "Why?")] for scene in scenes
    ]
    names = "first token (s)", "follow-up (s)"
    times = dict(zip(names, map(median, zip(*runs, strict=True)), strict=True))
    for _ in range(2 * gpu):  # the first round meets new batch sizes
        requests = [Request(files(frames), tokens=ANSWER_TOKENS) for _ in range(CLIENTS)]
        start = time.perf_counter()
        ask.together(requests)
        times[f"{CLIENTS} clients at once (s)"] = time.perf_counter() - start
    return times


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a real capture's frames")
    parser.add_argument("--size", choices=SIZES, default="2B")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--stride", type=int, default=3)
    args = parser.parse_args()
    footage, takes = Footage(args.folder, args.stride), count()
    with tempfile.TemporaryDirectory() as folder:
        rows = speed(
            Path(folder),
            args.size,
            lambda frames: footage.files("PNG", frames, next(takes)),
            args.frames,
            args.repeats,
        )
        print(table(list(rows)))


if __name__ == "__main__":
    main()
