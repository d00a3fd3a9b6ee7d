"""Qwen3-VL at its real dimensions with random weights, beside stock vLLM.

python -m benchmarks.qwen FRAMES [--size 2B]
"""

import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.footage import Footage
from benchmarks.interfaces import Chat, Request, together
from benchmarks.peers import stock_vllm
from merge3d.markdown import table
from merge3d_server.machine.cpu import cpu_dtype
from tests.support.qwen import SIZES, write_qwen
from tests.support.servers import MERGE3D, Server

CLIENTS = 8
SETTINGS = [
    {"retention": 1.0},
    {"retention": 0.3},
    {"retention": 0.1},
    {"retention": 0.5, "encoder_retention": 0.375},
]
Files = Callable[[int], list[bytes]]
"""Gives so many unseen frames."""


def speed(
    folder: Path, size: str, kinds: dict[str, Files], frames: int, repeats: int
) -> Iterator[dict[str, Any]]:
    """A GPU holds both servers at once. A CPU has one at a time, and fewer runs."""
    write_qwen(folder, size)
    gpu, length = torch.cuda.is_available(), 320 * frames + 256
    dtype = "auto" if gpu else str(cpu_dtype()).removeprefix("torch.")
    flags = f"--max-model-len {length} --kv-cache-memory-bytes "
    flags += f"{2**33} --gpu-memory-utilization 0.4" if gpu else f"{2**18 * length} --enforce-eager"
    command = [MERGE3D, "serve", folder, "--dtype", dtype, "--max-frames", frames, *flags.split()]
    starts = [partial(stock_vllm, dtype, flags, folder), partial(Server, command, timeout=3600)]
    rivals: list[tuple[int, dict[str, float]]] = [(frames, {}), (max(1, frames // 2), {})]
    ours = [(frames, options) for options in (SETTINGS if gpu else [SETTINGS[0], SETTINGS[-1]])]
    with ExitStack() as stack:
        started = [stack.push(start()) for start in starts * gpu]
        for server in started:
            server.wait()
        for index, runs in enumerate([rivals, ours]):
            with started[index] if gpu else starts[index]() as server:
                for (kind, files), (shown, options) in product(kinds.items(), runs):
                    row: dict[str, Any] = {"system": "Merge3D" if options else "stock vLLM"}
                    row |= {"frames": f"{shown} {kind}s"} | dict.fromkeys(SETTINGS[-1], "")
                    yield row | options | _times(Chat(server, **options), files, shown, repeats)


def _times(ask: Chat, files: Files, frames: int, repeats: int) -> dict[str, float]:
    """Bodies are ready before the clock starts: writing them would take as long as a GPU's work."""
    gpu = torch.cuda.is_available()
    ask(Request(files(frames if gpu else 1)))
    scenes = [files(frames) for _ in range(repeats)]
    pairs = [[ask.body(Request(scene, text)) for text in ("What?", "Why?")] for scene in scenes]
    runs = [[ask.send(body).first_token for body in pair] for pair in pairs]
    names = "first token (s)", "follow-up (s)"
    times = dict(zip(names, map(median, zip(*runs, strict=True)), strict=True))
    if gpu:
        bodies = [ask.body(Request(files(frames))) for _ in range(3 * CLIENTS)]
        times[f"scenes/s, {CLIENTS} clients"] = len(bodies) / together(ask.send, bodies, CLIENTS)
    return times


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a real capture's frames")
    parser.add_argument("--size", choices=SIZES, default="2B")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--stride", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=["PNG", "small JPEG"], default=["PNG"])
    args = parser.parse_args()
    footage, takes = Footage(args.folder, args.stride), count()

    def files(kind: str, frames: int) -> list[bytes]:
        return footage.files(kind, frames, next(takes))

    kinds: dict[str, Files] = {kind: partial(files, kind) for kind in args.kinds}
    with tempfile.TemporaryDirectory() as folder:
        print(table(list(speed(Path(folder), args.size, kinds, args.frames, args.repeats))))


if __name__ == "__main__":
    main()
