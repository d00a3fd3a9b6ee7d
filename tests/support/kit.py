"""VG-LLM's parity kit: checkpoints with formula weights, and the outputs of the authors' code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from merge3d.backbones.backbone import Backbone
from merge3d.layers.steps import finish
from merge3d.scene import Scene
from tests.vgllm.make_checkpoint import read_manifest, state_dict, tensor, write_checkpoint

__all__ = [
    "CASES",
    "KIT",
    "error",
    "expected",
    "geometry_of",
    "pixels_of",
    "read_manifest",
    "state_dict",
    "tensor",
    "write_checkpoint",
]

KIT = Path(__file__).parents[1] / "vgllm"
CASES: dict[str, Any] = json.loads((KIT / "cases.json").read_text())


def pixels_of(scene: Scene) -> Tensor:
    return torch.stack([scene.pixels(index) for index in range(len(scene.views))])


def geometry_of(backbone: Backbone, pixels: Tensor, share: float = 1, scored: bool = False) -> Any:
    grid = pixels.shape[2] // backbone.layout.cell, pixels.shape[3] // backbone.layout.cell
    states = finish(backbone.geometry.embed(pixels, grid, share)).unbind()
    return finish(backbone.geometry(states, [grid] * len(states), share, scored))


def expected(case: str) -> dict[str, Tensor]:
    return load_file(KIT / "expected" / f"{case}.safetensors")


def error(case: str, name: str, ours: Tensor, rms: bool = False) -> float:
    """The largest (or the root mean square) difference, over the expected root mean square."""
    wanted = expected(case)[name]
    if sampled := CASES[case].get("sampled", {}).get(name):
        assert ours.numel() == torch.Size(sampled["shape"]).numel()
        ours = ours.reshape(-1)[:: sampled["stride"]]
    difference = ours.cpu().float().reshape(wanted.shape) - wanted
    size = difference.square().mean().sqrt() if rms else difference.abs().max()
    return float(size / wanted.square().mean().sqrt())
