"""Qwen3-VL with random weights, beside stock vLLM.

python -m benchmarks.qwen FRAMES [--size 2B]

The size `empty` has one narrow layer in each part, so that the host's work is what is timed.
"""

import json
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from PIL import Image

from benchmarks.footage import Footage
from benchmarks.interfaces import Chat, Request, together
from benchmarks.peers import stock_vllm
from merge3d.markdown import table
from merge3d_server.machine.cpu import cpu_dtype
from tests.support.qwen import SIZES, write_qwen
from tests.support.samples import encode
from tests.support.servers import MERGE3D, Server

CLIENTS = 8
SETTINGS = [
    {"retention": 1.0},
    {"retention": 0.3},
    {"retention": 0.1},
    {"retention": 0.5, "encoder_retention": 0.375},
]
KINDS = "PNG", "small JPEG", "JPEG", "video"
Files = Callable[[int, float], list[bytes]]
"""Gives so many unseen frames, with that share of their usual pixels."""


class Run(NamedTuple):
    frames: int
    pixels: float
    options: dict[str, float]  # none for stock vLLM


def speed(
    folder: Path, size: str, kinds: dict[str, Files], frames: int, repeats: int
) -> Iterator[dict[str, Any]]:
    """A GPU holds both servers at once. A CPU has one at a time, and fewer runs."""
    write_qwen(folder, size)
    gpu, length = torch.cuda.is_available(), 512 * frames + 1024
    dtype = "auto" if gpu else str(cpu_dtype()).removeprefix("torch.")
    flags = f"--max-model-len {length} --kv-cache-memory-bytes "
    if gpu:
        flags += f"{2**33} --gpu-memory-utilization 0.4"
    else:
        flags += f"{2**26 if size == 'empty' else 2**18 * length} --enforce-eager"
    command = [MERGE3D, "serve", folder, "--dtype", dtype, "--max-frames", frames, *flags.split()]
    command += ["--index-model", "none"]
    # Its frames are capped as ours are, and it takes as many from a video.
    stock_flags = f"{flags} --media-io-kwargs '{json.dumps({'video': {'num_frames': frames}})}'"
    stock = partial(stock_vllm, dtype, stock_flags, folder)
    starts = [stock, partial(Server, command, timeout=3600)]
    rivals = [Run(frames, 1, {}), Run(max(1, frames // 2), 1, {}), Run(frames, 0.5, {})]
    settings = SETTINGS if gpu else [SETTINGS[0], SETTINGS[-1]]
    ours = [Run(frames, 1, options) for options in settings]
    is_quick = gpu or size == "empty"
    if size == "empty":
        rivals, ours = rivals[:1], ours[:1]
    with ExitStack() as stack:
        started = [stack.push(start()) for start in starts * gpu]
        for server in started:
            server.wait()
        for index, runs in enumerate([rivals, ours]):
            with started[index] if gpu else starts[index]() as server:
                for (kind, files), run in product(kinds.items(), runs):
                    if kind == "video" and run.frames < frames:
                        continue
                    row: dict[str, Any] = {"system": "Merge3D" if run.options else "stock vLLM"}
                    row |= {"files": kind, "frames": run.frames, "pixels": run.pixels}
                    row |= dict.fromkeys(SETTINGS[-1], "") | run.options
                    ask = Chat(server, **run.options)
                    ask.takes_video = True
                    yield row | _times(
                        ask, partial(files, run.frames, run.pixels), repeats, is_quick
                    )


def _times(
    ask: Chat, files: Callable[[], list[bytes]], repeats: int, is_quick: bool
) -> dict[str, float]:
    """Bodies are ready before the clock starts: writing them would take as long as a GPU's work."""
    ask(Request(files() if is_quick else [encode(Image.new("RGB", (64, 64)))]))
    scenes = [files() for _ in range(repeats)]
    pairs = [[ask.body(Request(scene, text)) for text in ("What?", "Why?")] for scene in scenes]
    runs = [[ask.send(body) for body in pair] for pair in pairs]
    times = {
        "prompt tokens": runs[0][0].prompt_tokens,
        "first token (s)": median(cold.first_token for cold, _ in runs),
        "follow-up (s)": median(again.first_token for _, again in runs),
    }
    if is_quick:
        bodies = [ask.body(Request(files())) for _ in range(min(3, repeats) * CLIENTS)]
        times[f"scenes/s, {CLIENTS} clients"] = len(bodies) / together(ask.send, bodies, CLIENTS)
    return times


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a real capture's frames")
    parser.add_argument("--size", choices=[*SIZES, "empty"], default="2B")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--pixels", type=float, default=1, help="a share of the usual ones")
    parser.add_argument("--stride", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["PNG"])
    args = parser.parse_args()
    footage, takes = Footage(args.folder, args.stride), count()

    def files(kind: str, frames: int, pixels: float) -> list[bytes]:
        return footage.files(kind, frames, next(takes), pixels * args.pixels)

    kinds: dict[str, Files] = {kind: partial(files, kind) for kind in args.kinds}
    with tempfile.TemporaryDirectory() as folder:
        print(table(list(speed(Path(folder), args.size, kinds, args.frames, args.repeats))))


if __name__ == "__main__":
    main()
