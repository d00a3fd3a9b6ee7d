"""VG-LLM with formula weights: 16-bit parity, then the encoders' and the merge's cost.

Needs no vLLM and no download. Full size by default on a GPU, tiny on a CPU.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig

from benchmarks import plain
from benchmarks.measure import compare
from merge3d.backbones.backbone import Backbone
from merge3d.backbones.vgllm import VGLLM
from merge3d.layers.groups import kept_count
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, default_dtype
from merge3d.markdown import table
from merge3d.merge.methods import merge3d
from merge3d.merge.plus import cover
from merge3d.merge.signals import Signals
from merge3d.pipeline import Pipeline
from merge3d.scene import Scene
from tests.support.kit import CASES, KIT, error, geometry_of, pixels_of, read_manifest, tensor

Row = dict[str, Any]
# Root mean square error over the expected root mean square. Rounding alone gives about 0.01.
SIXTEEN_BIT_LIMIT = 0.03
MODELS = {"tiny": "tiny-v2", "full": "vgllm-4b"}


def load(size: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, dict[str, Tensor]]:
    """A config, and the tensors of its encoders."""
    folder = KIT / "models" / MODELS[size]
    tensors = {
        name: torch.from_numpy(tensor(name, shape)).to(device, dtype)
        for name, shape in read_manifest(folder / "manifest.json").items()
        if not name.startswith(("model.", "lm_head."))
    }
    return AutoConfig.from_pretrained(folder), tensors


def vggt(backbone: Backbone, pixels: Tensor) -> Tensor:
    return geometry_of(backbone, pixels).features


def fused(backbone: Backbone, pixels: Tensor, retention: float = 1) -> Tensor:
    digests = tuple(f"{index:04x}" for index in range(len(pixels)))
    shapes = ((pixels.shape[2], pixels.shape[3]),) * len(pixels)
    scene = Scene(tuple(pixels), digests, shapes, backbone.layout.cell)
    pipeline = Pipeline(backbone, cache_bytes=0)
    return finish(pipeline.encode(pipeline.start(scene, retention, True, True))).fused


def parity(device: torch.device) -> Iterator[Row]:
    """Tiny VG-LLM's fused tokens in 16 bits, against its authors' code."""
    dtype = default_dtype(device) if device.type == "cuda" else torch.bfloat16
    config, tensors = load("tiny", device, dtype)
    for case in "abcde":
        config.reference_frame = CASES[case]["reference_frame"]
        backbone = Backbone(VGLLM, config, Weights(tensors, device, dtype))
        images = [Image.open(KIT / frame).convert("RGB") for frame in CASES[case]["frames"]]
        scene = backbone.layout.scene([backbone.layout.prepare(image) for image in images], "crop")
        ours = fused(backbone, pixels_of(scene))
        off = error(case, "fused", ours, rms=True)
        yield {"case": case, "dtype": dtype, "error": off, "passed": off < SIXTEEN_BIT_LIMIT}


def encoders(size: str, frames: int, device: torch.device, repeats: int) -> Iterator[Row]:
    dtype = default_dtype(device)
    config, tensors = load(size, device, dtype)
    backbone = Backbone(VGLLM, config, Weights(tensors, device, dtype))
    if device.type == "cuda":
        backbone.compile()  # as the server does
    pixels = torch.randint(256, (frames, 3, 336, 518), dtype=torch.uint8, device=device)
    on_host = pixels.cpu()
    calls: dict[str, Callable[[], object]] = {
        "VGGT and its projector": partial(vggt, backbone, pixels),
        "both encoders, with scores": partial(fused, backbone, on_host),
        "the same at encoder_retention 0.375": partial(fused, backbone, on_host, 0.375),
        "plain eager specification": partial(plain.PlainEncoders(config, tensors), pixels),
    }
    for name, cost in compare(calls, device, repeats).items():
        label = f"{frames} frames of 336x518, {size} size"
        yield {label: name, "seconds": cost.seconds, "extra MB": round(cost.extra_mb)}


def merges(total: int, width: int, device: torch.device, repeats: int, peer: bool) -> Iterator[Row]:
    dtype = default_dtype(device)
    features, features_3d = torch.randn(2, total, width, device=device, dtype=dtype)
    score_2d, score_3d = torch.rand(2, total, device=device)
    key_2d, key_3d = torch.randn(total, 80, device=device), torch.randn(total, 64, device=device)
    signals = Signals(features, score_2d, key_2d, features_3d, score_3d, key_3d)

    count = kept_count(total, 0.1)
    calls: dict[str, Callable[[], object]] = {
        "merge3d": lambda: merge3d(signals, count).apply(features),
        "merge3d-plus": lambda: cover(signals, count).apply(features),
    }
    if peer:
        calls["literal pseudo-code"] = partial(plain.merge, signals, count)
    for name, (seconds, extra) in compare(calls, device, repeats).items():
        yield {"merge at 0.1": name, "N": total, "seconds": seconds, "extra MB": round(extra)}


def all_merges(size: str, device: torch.device, repeats: int) -> Iterator[Row]:
    """The merge alone, on random signals."""
    total, width = (8064, 2048) if size == "full" else (504, 256)
    yield from merges(total, width, device, repeats, peer=True)
    yield from merges(4 * total, width, device, repeats, peer=False)


def parser(description: str | None) -> ArgumentParser:
    gpu = torch.cuda.is_available()
    parser = ArgumentParser(description=description)
    parser.add_argument("--size", choices=MODELS, default="full" if gpu else "tiny")
    parser.add_argument("--frames", type=int, default=20 if gpu else 2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(device=torch.device("cuda" if gpu else "cpu"))
    return parser


@torch.inference_mode()
def main() -> None:
    args = parser(__doc__).parse_args()
    print(table(errors := list(parity(args.device))), end="\n\n", flush=True)
    if not all(row["passed"] for row in errors):
        sys.exit(f"parity failed: the limit is {SIXTEEN_BIT_LIMIT}")
    print(table(list(all_merges(args.size, args.device, args.repeats))), end="\n\n", flush=True)
    print(table(list(encoders(args.size, args.frames, args.device, args.repeats))))


if __name__ == "__main__":
    main()
