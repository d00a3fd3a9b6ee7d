"""SmolVLM2 under Merge3D, OpenVINO, llama.cpp and stock vLLM, on the same cores and dtype.

The systems take turns on the same files, which are new to each of them, and times are medians.
"""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from benchmarks import peers
from benchmarks.footage import Footage
from benchmarks.interfaces import Ask, Chat, Client, Command, Request, Timing, together
from benchmarks.language import Judge
from merge3d.backbones import CPU_MODEL
from merge3d.encoder import Encoder
from merge3d.markdown import table
from merge3d.media.files import evenly_spaced
from merge3d.tune.language_model import LanguageModel
from merge3d_server.machine.cpu import cpu_dtype
from merge3d_server.metrics import STAGES
from tests.support.servers import MERGE3D, Server

Row = dict[str, Any]
FRAMES, CLIENTS, CLIENT_FRAMES, ANSWER = 16, 8, 6, 128
EXACT, FAST = "Merge3D", "Merge3D, fast"
OPTIONS: dict[str, dict[str, Any]] = {
    EXACT: {"retention": 1},
    "Merge3D, recommended": {
        "retention": 0.5,
        "encoder_retention": 0.375,
        "method": "merge3d-plus",
    },
    FAST: {"retention": 0.3, "encoder_retention": 0.375, "method": "merge3d-plus"},
}
SECTIONS = "cold", "generation", "reuse", "clients", "interfaces", "stages"


class Bench:
    def __init__(self, ours: Server, others: dict[str, Any], args: Namespace) -> None:
        self.ours, self.peers, self.repeats = ours, others, args.repeats
        self.files = Footage(args.folder, args.stride).files
        self.systems = others | {name: Chat(ours, **options) for name, options in OPTIONS.items()}
        self.servers = {name: s for name, s in others.items() if isinstance(s, Chat)}
        self.scenes = [self.files("PNG", FRAMES, take) for take in range(self.repeats)]
        for system in self.systems.values():
            system(Request(self.files("PNG", 2), tokens=4))  # warm-up

    def _medians(self, measure: Callable[[int], dict[str, float]]) -> dict[str, float]:
        runs = [measure(take) for take in range(self.repeats)]
        return {name: median(run[name] for run in runs) for name in runs[0]}

    def cold(self) -> Iterator[Row]:
        """Seconds to the first token on 16 cold PNGs."""

        def measure(take: int) -> dict[str, float]:
            return {
                name: system(Request(self.files("PNG", FRAMES, take))).first_token
                for name, system in self.systems.items()
            }

        times = self._medians(measure)
        best = min(self.peers, key=times.__getitem__)
        for name, seconds in times.items():
            speed = times[best] / seconds
            yield {"system": name, "first token (s)": seconds, f"times {best}'s speed": speed}
        for name in list(OPTIONS)[1:]:
            count = max(1, round(FRAMES * times[name] / times[best]))
            fewer = [self.peers[best](Request(self.files("PNG", count))) for _ in self.scenes]
            seconds = median(timing.first_token for timing in fewer)
            yield {"system": f"{best}, {count} frames", "first token (s)": seconds} | {
                f"times {best}'s speed": times[best] / seconds
            }

    def generation(self) -> Iterator[Row]:
        """Tokens a second in one stream, about one frame."""

        def measure(take: int) -> dict[str, float]:
            request = Request(self.files("PNG", 1, take), tokens=ANSWER + 1)
            servers = self.servers | {EXACT: self.systems[EXACT]}
            timings = {name: server(request) for name, server in servers.items()}
            return {name: ANSWER / (t.total - t.first_token) for name, t in timings.items()}

        yield self._medians(measure)

    def reuse(self) -> Iterator[Row]:
        """Seconds to the first token about 16 PNGs, some or all of them known."""
        for options in OPTIONS[EXACT], {"retention": 0.1}, OPTIONS[FAST]:

            def measure(take: int, options: dict[str, Any] = options) -> dict[str, float]:
                files, ask = self.files("PNG", FRAMES + 3, take), Chat(self.ours, **options)
                scene, other = files[:FRAMES], Chat(self.ours, **options | {"retention": 0.11})
                steps: dict[str, Timing] = {
                    "cold": ask(Request(scene)),
                    "follow-up": ask(Request(scene, "What is on the floor?")),
                    "slid by one frame": ask(Request(files[1:-2])),
                    "slid again": ask(Request(files[2:-1])),
                    "and again": ask(Request(files[3:])),
                    "then at retention 0.11": other(Request(files[3:])),
                }
                return {step: timing.first_token for step, timing in steps.items()}

            yield {"options": options} | self._medians(measure)

    def clients(self) -> Iterator[Row]:
        """8 clients at once, each with its own 6 cold PNGs and 128 output tokens. One run."""
        scenes = [self.files("PNG", CLIENT_FRAMES, take) for take in range(CLIENTS)]
        for name, system in (self.servers | {FAST: self.systems[FAST]}).items():
            requests = [Request(scene, tokens=ANSWER) for scene in scenes]
            yield {"system": name, "seconds": together(system, requests, CLIENTS)}

    def interfaces(self) -> Iterator[Row]:
        """Seconds to the first token, cold, in the fast setting. One run each."""
        ways = {"chat": Chat, "/v1/ask": Ask, "client": Client, "command, to its exit": Command}
        cases = [*(("PNG", n) for n in (1, 6, 32, 64)), ("JPEG", 6), ("video", 32)]
        for kind, frames in cases:
            yield {"files": kind, "frames": frames} | {
                name: way(self.ours, **OPTIONS[FAST])(Request(self.files(kind, frames)))[0]
                for name, way in ways.items()
            }

    def stages(self) -> Iterator[Row]:
        """Seconds by stage of a cold request. Decode and preprocess are summed over threads."""
        for name, kind, frames in (EXACT, "PNG", 16), (FAST, "PNG", 16), (FAST, "video", 32):
            request, before = Request(self.files(kind, frames)), self.ours.metrics()
            total = self.systems[name](request).total
            spent = {key: value - before.get(key, 0) for key, value in self.ours.metrics().items()}
            own = {stage: spent[f"merge3d_stage_seconds_total:{stage}"] for stage in STAGES}
            yield {"system": name, "files": f"{frames}, {kind}", **own} | {
                "prefill": spent["vllm:request_prefill_time_seconds_sum"],
                "total": total,
            }


def with_losses(rows: list[Row], scenes: list[list[bytes]]) -> list[Row]:
    """Adds the mean KL from the exact model on all frames, in float32, to the lossy rows."""
    encoder = Encoder.load(CPU_MODEL, "cpu")
    language = LanguageModel(CPU_MODEL, encoder.backbone.layout, torch.device("cpu"))
    losses = defaultdict(list)
    for scene in scenes:
        with tempfile.TemporaryDirectory() as folder:
            paths = Request(scene).save(Path(folder))
            judge = Judge(language, encoder(paths))
            for name in (row["system"] for row in rows):
                if name.endswith(" frames"):
                    fewer = evenly_spaced(paths, int(name.split()[-2]))
                    losses[name].append(judge.divergence(encoder(fewer)))
                elif name in OPTIONS.keys() - {EXACT}:
                    losses[name].append(judge.divergence(encoder(paths, **OPTIONS[name])))
    return [row | {"KL": f"{mean(losses[row['system']] or [0]):.3f}"} for row in rows]


def main() -> None:
    gpu = torch.cuda.is_available()
    share = "--gpu-memory-utilization 0.4" if gpu else ""  # two servers share one GPU
    stock_flags = share or "--block-size 32 --kv-cache-memory-bytes 1G"
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the frames of a real capture, 64 or more")
    parser.add_argument("--stride", type=int, default=3, help="between the frames of a scene")
    parser.add_argument("--llama", type=Path, help="where build-llama.sh has built llama.cpp")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stock-flags", default=stock_flags)
    parser.add_argument("--out", type=Path, default="speed.md")
    args = parser.parse_args()
    dtype = "bfloat16" if gpu else str(cpu_dtype()).removeprefix("torch.")

    tables: dict[str, list[Row]] = {}
    with ExitStack() as stack:
        others: dict[str, Any] = {}
        if {"cold", "generation", "clients"} & set(args.sections):
            stock = stack.enter_context(peers.stock_vllm(dtype, args.stock_flags))
            others["stock vLLM"] = Chat(stock)
            if args.llama:
                others["llama.cpp"] = Chat(stack.enter_context(peers.llama_cpp(args.llama, dtype)))
        if "cold" in args.sections and not gpu:
            others["OpenVINO"] = peers.OpenVINO(dtype)
        command = [MERGE3D, "serve", CPU_MODEL, *share.split()]
        bench = Bench(stack.enter_context(Server(command, timeout=1800)), others, args)
        for name in args.sections:
            tables[name] = list(getattr(bench, name)())
            if name == "cold" and not gpu:  # its memory is needed for the clients
                del bench.systems["OpenVINO"], others["OpenVINO"]
            print(table(tables[name]), end="\n\n", file=sys.stderr, flush=True)
    if "cold" in tables:  # only now: there is no room for the judge beside the servers
        with torch.inference_mode():
            tables["cold"] = with_losses(tables["cold"], bench.scenes)
    parts = [f"{getattr(Bench, name).__doc__}\n\n{table(rows)}\n" for name, rows in tables.items()]
    args.out.write_text(report := "\n".join([f"All in {dtype}.\n", *parts]))
    print(report)


if __name__ == "__main__":
    main()
