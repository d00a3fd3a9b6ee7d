"""Qwen3-VL at its real dimensions with random weights, beside stock vLLM: a cold first token.

python -m benchmarks.qwen FRAMES [--size 2B]
"""

import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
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

SETTINGS = {"exact": {"retention": 1.0}, "fast": {"retention": 0.5, "encoder_retention": 0.375}}


def speed(
    folder: Path, size: str, files: Callable[[int], list[bytes]], frames: int, repeats: int
) -> Iterator[dict[str, Any]]:
    """One server at a time, since two may not fit. `files` gives so many unseen frames."""
    write_qwen(folder, size)
    gpu, length = torch.cuda.is_available(), 320 * frames + 256
    dtype = "auto" if gpu else str(cpu_dtype()).removeprefix("torch.")
    flags = f"--max-model-len {length}"
    flags += "" if gpu else f" --enforce-eager --kv-cache-memory-bytes {2**18 * length}"

    def first_token(ask: Chat) -> float:
        ask(Request(files(1)))
        return median(ask(Request(files(frames))).first_token for _ in range(repeats))

    with stock_vllm(dtype, flags, folder) as server:
        stock = first_token(Chat(server))
    yield {"system": "stock vLLM", "first token (s)": stock, "times its speed": 1}
    command = [MERGE3D, "serve", folder, "--dtype", dtype, "--max-frames", frames, *flags.split()]
    with Server(command, timeout=3600) as server:
        for name, options in SETTINGS.items():
            ours = first_token(Chat(server, **options))
            yield {"system": f"Merge3D, {name}", "first token (s)": ours} | {
                "times its speed": stock / ours
            }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a real capture's frames")
    parser.add_argument("--size", choices=SIZES, default="2B")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    footage = Footage(args.folder, stride=3)
    with tempfile.TemporaryDirectory() as folder:
        rows = speed(
            Path(folder), args.size, lambda n: footage.files("PNG", n), args.frames, args.repeats
        )
        print(table(list(rows)))


if __name__ == "__main__":
    main()
