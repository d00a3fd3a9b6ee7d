"""DINOv2 on each frame. It matches surfaces across views, and only guides."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Dinov2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.encoding import Encoding, normalise, pool_patches
from merge3d.layers.export import fastest_runner
from merge3d.layers.rotary import Rotary
from merge3d.layers.stack import Stack
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights
from merge3d.scene import Shape

CHECKPOINT = "facebook/dinov2-small"
FEW_TOKENS = 128  # in a frame of up to so many, a token is 2x2 patches; otherwise it is one


class DINOv2:
    """No frame sees another, so a frame's state is its whole encoding: features, key and score."""

    def __init__(self, weights: Weights, checkpoint: str | None) -> None:
        self.model = Dinov2Model.from_pretrained(
            checkpoint or CHECKPOINT, dtype=weights.dtype, attn_implementation=IMPLEMENTATION
        )
        self.model.to(weights.device).requires_grad_(False)
        layers = list(self.model.encoder.layer)
        self._stack = Stack(layers, special=1, runner=fastest_runner(weights))
        self.rotaries: list[Rotary] = []
        self._width = self.model.config.hidden_size

    def embed(self, pixels: Tensor, grid: Shape, retention: float) -> Steps[Tensor]:
        """No patches are grouped: this is cheap, and decides where the tower's work goes."""
        unit = 2 if grid[0] * grid[1] <= FEW_TOKENS else 1
        shape = [unit * side * self.model.config.patch_size for side in grid]
        small = F.interpolate(pixels.float(), shape, mode="bicubic", antialias=True)
        x = self.model.embeddings(normalise(small, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        out = yield from self._stack(x, scored=True, lossy=retention < 1)
        assert out.score is not None
        state = torch.cat([self.model.layernorm(out.features), out.key, out.score[..., None]], -1)
        return pool_patches(state[:, 1:], unit * grid[1], unit)

    def descriptors(self, states: Sequence[Tensor], grids: Sequence[Shape]) -> Tensor:
        return torch.cat([state[:, : self._width] for state in states])

    def __call__(
        self, states: Sequence[Tensor], grids: Sequence[Shape], retention: float, scored: bool
    ) -> Steps[Encoding]:
        yield
        every = torch.cat(list(states))
        return Encoding(every[:, : self._width], every[:, self._width : -1], every[:, -1])
