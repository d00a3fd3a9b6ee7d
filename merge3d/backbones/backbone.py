"""A backbone is a tower, a geometry, a fusion and a layout. Caching and merging fit them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from merge3d.backbones.layout import Layout
from merge3d.layers.encoding import Encoding
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights
from merge3d.merge.signals import Signals
from merge3d.meter import Clock


class Geometry(Protocol):
    def embed(self, pixels: Tensor, retention: float) -> Steps[Tensor]:
        """The part that sees each frame alone: [F, patches, C]."""

    def __call__(self, states: Tensor, retention: float, scored: bool) -> Steps[Encoding]:
        """The rest, on all the frames of one scene."""


@dataclass(frozen=True)
class FrameWork:
    """All that depends on one frame alone, and so can serve any scene that holds it."""

    semantic: Encoding  # [T, ...]
    state: Tensor  # [patches, C], from `Geometry.embed`

    @property
    def nbytes(self) -> int:
        return self.semantic.nbytes + self.state.nbytes


class Backbone:
    """Pixels are [F, 3, H, W] in uint8. `retention` is the share of patches in the deep layers."""

    architecture: ClassVar[str]  # as the checkpoint's config names it
    checkpoint: ClassVar[str]  # the default one
    language: ClassVar[tuple[str, str]]  # the language model's architecture, and its body's prefix
    layout_class: ClassVar[type[Layout]]
    tower: Callable[[Tensor, float], Steps[Encoding]]
    geometry: Geometry

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        self.layout, self.device = self.layout_class(config), weights.device
        # Frames per pass. A CPU takes one at a time, which stays in its cache.
        self.batch = 1 if self.device.type == "cpu" else 16

    def fuse(self, features_2d: Tensor, features_3d: Tensor) -> Tensor:
        """The tokens that the language model reads. By default geometry only guides the merge."""
        return features_2d

    def frames(self, pixels: Tensor, retention: float, clock: Clock) -> Steps[list[FrameWork]]:
        """The results are on the host, where they are cached."""
        pixels = pixels.to(self.device)
        semantic = yield from clock.timed("2d", self.tower(pixels, retention))
        states = yield from clock.timed("3d", self.geometry.embed(pixels, retention))
        columns = (*vars(semantic).values(), states)
        rows = zip(*([row.clone() for row in x.cpu()] for x in columns), strict=True)
        return [FrameWork(Encoding(*seen), state) for *seen, state in rows]

    def signals(
        self, frames: Sequence[FrameWork], retention: float, scored: bool, clock: Clock
    ) -> Steps[Signals]:
        states = torch.stack([frame.state.to(self.device) for frame in frames])
        geometry = yield from clock.timed("3d", self.geometry(states, retention, scored))
        geometry = geometry.map(lambda x: x.flatten(0, 1))
        columns = zip(*(vars(frame.semantic).values() for frame in frames), strict=True)
        features, key, score = (torch.cat(column).to(self.device) for column in columns)
        fused = self.fuse(features, geometry.features)
        return Signals(fused, score, key, geometry.features, geometry.score, geometry.key)
