"""A backbone is a tower, a geometry, a fusion and a layout. Caching and merging fit them all."""

from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from merge3d.backbones.layout import Layout
from merge3d.layers.encoding import Encoding
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights

COMPILED_VARIANTS = 32  # of one kind of block. PyTorch would go back to eager after 8


class Tower(Protocol):
    blocks: list[nn.Module]  # the parts that repeat, and are worth compiling

    def __call__(self, pixels: Tensor, share: float) -> Steps[Encoding]:
        """Each frame's tokens, [F, T, ...], with `share` of its patches in the deep layers."""


class Geometry(Protocol):
    blocks: list[nn.Module]

    def embed(self, pixels: Tensor, retention: float) -> Steps[Tensor]:
        """The part that sees each frame alone, and so can serve any scene: [F, ...]."""

    def looks(self, states: Tensor) -> Tensor:
        """[F, T, C]: alike for tokens that show the same thing, from any view."""

    def __call__(self, states: Tensor, retention: float, scored: bool) -> Steps[Encoding]:
        """The rest, on all the frames of one scene."""


class Backbone:
    """Pixels are [F, 3, H, W] in uint8."""

    architecture: ClassVar[str]  # as the checkpoint's config names it
    checkpoint: ClassVar[str]  # the default one
    language: ClassVar[tuple[str, str]]  # the language model's architecture, and its body's prefix
    layout_class: ClassVar[type[Layout]]
    fuses: ClassVar[bool] = False  # geometry is added to the tokens, and does not only guide
    tower: Tower
    geometry: Geometry

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        self.layout, self.device = self.layout_class(config), weights.device
        # Frames per pass. A CPU takes one at a time, which stays in its cache.
        self.batch = 1 if self.device.type == "cpu" else 16
        self.cold = False  # whether kernels are made at their first use

    def compile(self, backend: object = "inductor") -> None:
        """Blocks of a kind share their graphs, for any number of frames and patches."""
        self.cold = True
        torch._dynamo.config.recompile_limit = COMPILED_VARIANTS
        for block in (*self.tower.blocks, *self.geometry.blocks):
            block.compile(backend=backend, dynamic=True)
