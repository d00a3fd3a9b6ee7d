"""SmolVLM2 under Merge3D, stock vLLM and transformers' generate, on the same cores and dtype.

Each system gets the same files in turn. A cold request's files are new to it.
"""

import json
import shlex
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from matplotlib.figure import Figure
from merge3d.models import SMOLVLM

from benchmarks.peers import Ask, Chat, Command, Generate, Request, Timing
from merge3d.markdown import table
from merge3d.options import METHODS
from merge3d_server.api.metrics import STAGES
from merge3d_server.machine import cpu_environment
from tests.support.samples import unseen_files
from tests.support.servers import MERGE3D, Server

Row = dict[str, Any]
EXACT, FAST = "Merge3D", "Merge3D, encoder_retention 0.375"
STOCK, GENERATE = "stock vLLM", "generate"
OPTIONS: dict[str, dict[str, float]] = {
    EXACT: {"retention": 0.1},
    FAST: {"retention": 0.1, "encoder_retention": 0.375},
}
STOCK_CPU_FLAGS = "--enforce-eager --block-size 32 --kv-cache-memory-bytes 2G"


class Bench:
    def __init__(self, ours: Server, stock: Server, generate: Generate, repeats: int) -> None:
        self.ours, self.generate, self.repeats = ours, generate, repeats
        self.systems: dict[str, Any] = {GENERATE: generate, STOCK: Chat(stock)}
        self.systems |= {name: Chat(ours, **options) for name, options in OPTIONS.items()}
        for system in self.systems.values():
            system(Request(unseen_files("PNG", 2), tokens=4))  # warm-up

    def cold(self) -> Iterator[Row]:
        """Seconds to the first token of a cold request, at retention 0.1."""
        cases = [*(("PNG", frames) for frames in (1, 6, 16, 32)), ("JPEG", 6), ("video", 32)]
        for kind, frames in cases:
            repeats = self.repeats if (kind, frames) in (("PNG", 1), ("PNG", 16)) else 1
            times = _medians(partial(self._cold, kind, frames), repeats)
            yield {"files": kind, "frames": frames} | times

    def _cold(self, kind: str, frames: int) -> dict[str, float]:
        request = Request(unseen_files(kind, frames))
        return {name: system(request).first_token for name, system in self.systems.items()}

    def reuse(self) -> Iterator[Row]:
        """Seconds to the first token for one scene of 16 PNGs, at retention 0.1."""
        for name, seconds in _medians(self._reuse, self.repeats).items():
            yield {"request": name, "first token (s)": seconds}

    def _reuse(self) -> dict[str, float]:
        *files, new = unseen_files("PNG", 17)
        first, second = Request(files), Request(files, "What is on the floor?")
        slid, stock, ours = Request([*files[1:], new]), self.systems[STOCK], self.systems[EXACT]
        steps: dict[str, Callable[[], Timing]] = {
            "cold": partial(ours, first),
            "follow-up question": partial(ours, second),
            "known scene at a new ratio, 0.11": partial(Chat(self.ours, retention=0.11), first),
            "window slid by one frame": partial(ours, slid),
            "stock vLLM: cold": partial(stock, first),
            "stock vLLM: follow-up question": partial(stock, second),
            "stock vLLM: window slid by one frame": partial(stock, slid),
        }
        return {name: step().first_token for name, step in steps.items()}

    def clients(self) -> Iterator[Row]:
        """8 clients at once, each with its own cold scene of 6 PNGs and 128 output tokens."""
        requests = [Request(unseen_files("PNG", 6), tokens=128) for _ in range(8)]
        runs = {name: system.together for name, system in self.systems.items()}
        runs["generate, as one batch"] = lambda requests: self.generate(*requests)
        for name, run in runs.items():
            start = time.perf_counter()
            run(requests)
            seconds = time.perf_counter() - start
            yield {"system": name, "seconds": seconds, "output tokens/s": 8 * 128 / seconds}

    def interfaces(self) -> Iterator[Row]:
        """Seconds to the first token, cold, at retention 0.1 and encoder_retention 0.375."""
        ways = {"chat": Chat, "/v1/ask": Ask, "merge3d ask, start to exit": Command}
        for kind, frames in ("PNG", 1), ("PNG", 16), ("JPEG", 6), ("video", 32):
            yield {"files": kind, "frames": frames} | {
                name: way(self.ours, **OPTIONS[FAST])(Request(unseen_files(kind, frames)))[0]
                for name, way in ways.items()
            }

    def stages(self) -> Iterator[Row]:
        """Seconds by stage of a cold request with 32 output tokens, at retention 0.1."""
        for name, kind, frames in (EXACT, "PNG", 16), (FAST, "PNG", 16), (FAST, "JPEG", 6):
            request, before = Request(unseen_files(kind, frames), tokens=32), self.ours.metrics()
            total = self.systems[name](request).total
            spent = {key: value - before.get(key, 0) for key, value in self.ours.metrics().items()}
            own = {stage: spent[f"merge3d_stage_seconds_total:{stage}"] for stage in STAGES}
            yield {"system": name, "files": f"{frames} {kind}", **own} | {
                "prefill": spent["vllm:request_prefill_time_seconds_sum"],
                "generation": spent["vllm:request_decode_time_seconds_sum"],
                "total": total,
            }

    def methods(self) -> Iterator[Row]:
        """Every method at every ratio: 6 cold PNGs, 32 output tokens, exact encoders."""
        systems = {(STOCK, 1.0): self.systems[STOCK], ("none", 1.0): Chat(self.ours, retention=1)}
        for method in METHODS:
            for retention in (0.3, 0.1, 0.05):
                systems[method, retention] = Chat(self.ours, method=method, retention=retention)
        for (name, retention), system in systems.items():
            timing = system(Request(unseen_files("PNG", 6), tokens=32))
            yield {"method": name, "retention": retention} | {
                "prompt tokens": timing.prompt_tokens,
                "first token (s)": timing.first_token,
                "total (s)": timing.total,
            }


SECTIONS = ("cold", "reuse", "clients", "interfaces", "stages", "methods")


def _medians(measure: Callable[[], dict[str, float]], repeats: int) -> dict[str, float]:
    runs = [measure() for _ in range(repeats)]
    return {name: median(run[name] for run in runs) for name in runs[0]}


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, rows = figure.subplots(), [row for row in rows if row["files"] == "PNG"]
    frames = [row["frames"] for row in rows]
    for name in (GENERATE, STOCK, EXACT, FAST):
        axes.plot(frames, [row[name] for row in rows], marker="o", label=name)
    axes.set(xlabel="frames", ylabel="seconds", xticks=frames, ylim=(0, None))
    axes.set_title("First token of a cold request (SmolVLM2; Merge3D at retention 0.1)")
    axes.legend()
    figure.savefig(path, dpi=110)


def stock_server(args: Namespace) -> Server:
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", SMOLVLM]
    command += ["--host", "127.0.0.1", "--dtype", args.dtype, *shlex.split(args.stock_flags)]
    command += ["--mm-processor-kwargs", json.dumps({"do_image_splitting": False})]
    command += ["--limit-mm-per-prompt", json.dumps({"image": 64})]
    tuning = {} if torch.cuda.is_available() else cpu_environment()
    return Server(command, tuning | {"VLLM_PLUGINS": "", "VLLM_NO_USAGE_STATS": "1"}, timeout=1800)


def main() -> None:
    gpu = torch.cuda.is_available()
    share = ["--gpu-memory-utilization", "0.35"] if gpu else []  # three systems share one GPU
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--dtype", default="bfloat16" if gpu else "float32")
    parser.add_argument("--repeats", type=int, default=3, help="for 1 and 16 frames")
    parser.add_argument("--stock-flags", default=shlex.join(share) if gpu else STOCK_CPU_FLAGS)
    parser.add_argument("--out", type=Path, default="speed", help="writes OUT.md and OUT.png")
    args = parser.parse_args()

    with ExitStack() as stack:
        report = stack.enter_context(open(f"{args.out}.md", "w"))

        def write(title: str | None, rows: list[Row]) -> None:
            for file in (sys.stdout, report):
                print(f"{title}\n\n{table(rows)}\n", file=file, flush=True)

        generate = Generate(SMOLVLM, args.dtype)  # also brings the weights into the page cache
        stock = stack.enter_context(stock_server(args))
        command = [MERGE3D, "serve", SMOLVLM, "--dtype", args.dtype, *share]
        ours = stack.enter_context(Server(command, timeout=1800))
        write(
            "Seconds to a healthy server.",
            [{STOCK: stock.start_seconds, EXACT: ours.start_seconds}],
        )
        bench = Bench(ours, stock, generate, args.repeats)
        for name in args.sections:
            section = getattr(bench, name)
            write(section.__doc__, rows := list(section()))
            if name == "cold":
                plot(rows, Path(f"{args.out}.png"))


if __name__ == "__main__":
    main()
