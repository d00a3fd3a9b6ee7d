"""The part of `make gpu-check` that needs vLLM."""

import io
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from PIL import Image

from benchmarks import qwen
from benchmarks.interfaces import Chat, Request
from benchmarks.vgllm import MODELS, Row
from tests.support.calls import chat, logprobs
from tests.support.engines import engine, possible
from tests.support.kit import KIT, write_checkpoint
from tests.support.parity import FIRST, SIXTEEN_BIT_LIMIT, first_token_error, messages
from tests.support.samples import encode, unseen_files
from tests.support.servers import MERGE3D, Server

FLOAT32_LIMIT = 0.01


def parity(folder: Path) -> Iterator[Row]:
    """Tiny VG-LLM. Decoding steps, which replay CUDA graphs, are compared with the eager run's."""
    write_checkpoint(KIT / "models" / MODELS["tiny"], folder)
    gpu = torch.cuda.is_available()
    runs = [("eager", "float32"), ("compiled", "float32")]
    runs += [("compiled", "auto"), ("tensor parallel", "float32")] * gpu
    eager: torch.Tensor | None = None
    for mode, dtype in filter(lambda run: possible(run[0]), runs):
        exact = dtype == "float32"
        with engine(folder, mode, dtype) as server:
            # In 16 bits a merge may keep other tokens, and an answer take another turn.
            error = max(first_token_error(server, case) for case in (FIRST if exact else "abcd"))
            steps = torch.tensor(
                logprobs(chat(server, messages("a"), 8, retention=0.3, method="merge3d"))
            )
            graphs = "Graph capturing finished" in server.log()
        eager = steps if eager is None else eager
        drift = float((steps - eager).abs().max()) if exact else 0
        yield {
            "mode": mode,
            "dtype": dtype,
            "CUDA graphs": graphs,
            "first token's error": error,
        } | {
            "8 steps' difference from eager": drift if exact else "",
            "passed": max(error, drift) < (FLOAT32_LIMIT if exact else SIXTEEN_BIT_LIMIT)
            and graphs == (gpu and mode != "eager"),
        }


def qwen_speed(args: Namespace, folder: Path) -> Iterator[Row]:
    size, frames = ("8B", 16) if args.size == "full" else ("qwen3_vl", args.frames)

    def files(count: int, pixels: float) -> list[bytes]:
        images = [Image.open(io.BytesIO(file)) for file in unseen_files("PNG", count)]
        sides = [round(side * pixels**0.5) for side in images[0].size]
        return [encode(image.resize(sides)) for image in images]

    return qwen.speed(folder, size, {"PNG": files}, frames, args.repeats)


def speed(args: Namespace, folder: Path) -> Iterator[Row]:
    write_checkpoint(KIT / "models" / MODELS[args.size], folder)
    command = [MERGE3D, "serve", folder, "--max-frames", args.max_frames]
    with Server(command, timeout=3600) as server:
        largest = Request(unseen_files("PNG", args.max_frames, (518, 518)))
        seconds = Chat(server, retention=0.99, method="visionzip-3d")(largest).first_token
        yield {"request": "the largest scene", "retention": 0.99, "first token (s)": seconds}
        for options in (qwen.SETTINGS[0], *qwen.SETTINGS[-2:]):
            ask, runs = Chat(server, **options), []
            for _ in range(args.repeats):
                files = unseen_files("PNG", args.frames)
                bodies = [ask.body(Request(files, question, 65)) for question in ("What?", "Why?")]
                runs.append(list(map(ask.send, bodies)))
            names = f"{args.frames} cold frames", "follow-up"
            for name, timings in zip(names, zip(*runs, strict=True), strict=True):
                yield {"request": name, **options} | {
                    "first token (s)": median(t.first_token for t in timings),
                    "tokens/s": median(64 / (t.total - t.first_token) for t in timings),
                }
