"""A backbone is a tower, a geometry, a fusion and a layout. Caching and merging fit them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from merge3d.backbones.layout import FRAME_TOKENS, Layout
from merge3d.budget import Costs
from merge3d.errors import CheckpointError
from merge3d.geometry.dinov2 import DINOv2
from merge3d.geometry.vggt import VGGTGuide
from merge3d.layers.encoding import Encoding
from merge3d.layers.export import can_export
from merge3d.layers.graphs import Recorder, Replayed
from merge3d.layers.later import now
from merge3d.layers.rotary import Rotary
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights
from merge3d.scene import Shape

LARGE_GPU = 36 * 2**30  # bytes. Batches of 32 take 3 GB more than those of 16


class Tower(Protocol):
    costs: Costs
    rotaries: list[Rotary]  # what is worth compiling

    def __call__(self, pixels: Tensor, share: float) -> Steps[Encoding]:
        """Each frame's tokens, [F, T, ...], for one of the shares that `costs` lists."""


class Geometry(Protocol):
    rotaries: list[Rotary]

    def embed(self, pixels: Tensor, grid: Shape, retention: float) -> Steps[Tensor]:
        """The part that sees each frame alone, and so can serve any scene: [F, ...]."""

    def descriptors(self, states: Sequence[Tensor], grids: Sequence[Shape]) -> Tensor:
        """[N, C]: alike for tokens that show the same thing, from any view."""

    def __call__(
        self, states: Sequence[Tensor], grids: Sequence[Shape], retention: float, scored: bool
    ) -> Steps[Encoding]:
        """The rest, on all the frames of one scene: [N, ...]."""


GUIDES: dict[str, Callable[[Weights, str | None], Geometry]] = {"dinov2": DINOv2, "vggt": VGGTGuide}


@dataclass(frozen=True)
class Family:
    """The parts of the models that have one architecture."""

    layout: type[Layout]
    tower: Callable[[PreTrainedConfig, Weights], Tower]
    language: str  # the class of its language model in vLLM
    # The geometry whose features are added to the tokens. With none, a guide only steers the merge.
    fused: Callable[[PreTrainedConfig, Weights], Geometry] | None = None
    # If its tower's deep features are added to the first layers: vLLM's module and class for that.
    deep_language: tuple[str, str] | None = None
    recurrent: bool = False  # whether some of its language model's layers keep a state, not keys

    def deep_rows(self, config: PreTrainedConfig) -> int:
        """How many rows follow a token's own in its features."""
        return len(config.vision_config.deepstack_visual_indexes) if self.deep_language else 0

    def row_width(self, config: PreTrainedConfig) -> int:
        """Of a visual token, with its deep rows."""
        return config.get_text_config().hidden_size * (1 + self.deep_rows(config))

    def check(self, geometry: str | None, geometry_model: str | None) -> None:
        if geometry not in (None, *GUIDES):
            raise CheckpointError(f"the geometry must be {' or '.join(GUIDES)}, not {geometry}")
        if self.fused and (geometry == "dinov2" or geometry_model):
            raise CheckpointError("this model holds its own VGGT, so it takes no other geometry")


class Backbone:
    """Pixels are [F, 3, H, W] in uint8. Of two frames in one, the guide sees the first."""

    def __init__(
        self,
        family: Family,
        config: PreTrainedConfig,
        weights: Weights,
        geometry: str | None = None,
        geometry_model: str | None = None,
        frame_tokens: int = FRAME_TOKENS,
    ) -> None:
        family.check(geometry, geometry_model)
        self.layout, self.device = family.layout(config, frame_tokens), weights.device
        self.tower, self.fuses = family.tower(config, weights), family.fused is not None
        if family.fused:
            self.geometry = family.fused(config, weights)
        else:
            self.geometry = GUIDES[geometry or "dinov2"](weights, geometry_model)
        # Frames per pass. A CPU takes one at a time, which stays in its cache.
        self.batch = 1 if self.device.type == "cpu" else 16
        if self.device.type == "cuda" and torch.cuda.mem_get_info(self.device)[1] > LARGE_GPU:
            self.batch = 32
        # Whether kernels are made at their first use.
        self.cold = can_export(weights) and getattr(self.tower, "exported", False)

    def compile(self, backend: object = "inductor") -> None:
        for rotary in (*self.tower.rotaries, *self.geometry.rotaries):
            rotary.compile(backend)

    def use_graphs(self, recorder: Callable[[torch.device], Recorder]) -> None:
        """The two passes run side by side, so each has a recorder of its own."""
        self.see = Replayed(self.see, recorder(self.device))  # type: ignore[method-assign,assignment]
        self.embed = Replayed(self.embed, recorder(self.device))  # type: ignore[method-assign,assignment]

    def see(self, pixels: Tensor, share: float) -> Steps[list[Tensor]]:
        """The tower's pass. Few merges read its scores, so on a CPU those wait."""
        seen = yield from self.tower(pixels, share)
        return [
            seen.features,
            seen.key,
            seen.score if self.device.type == "cpu" else now(seen.score),
        ]

    def embed(self, pixels: Tensor, share: float) -> Steps[list[Tensor]]:
        """The geometry's pass on each frame alone."""
        grid = pixels.shape[2] // self.layout.cell, pixels.shape[3] // self.layout.cell
        return [(yield from self.geometry.embed(pixels[:, :3], grid, share))]
