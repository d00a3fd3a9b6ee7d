"""DINOv2 on each frame. It matches surfaces across views, and only guides."""

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Dinov2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.encoding import Encoding, normalise, pool_patches
from merge3d.layers.export import fastest_runner
from merge3d.layers.stack import Stack
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights

CHECKPOINT = "facebook/dinov2-small"


class DINOv2:
    """No frame sees another, so a frame's state is its whole encoding: features, key and score."""

    def __init__(self, tokens_across: int, weights: Weights) -> None:
        self.model = Dinov2Model.from_pretrained(
            CHECKPOINT, dtype=weights.dtype, attn_implementation=IMPLEMENTATION
        )
        self.model.to(weights.device).requires_grad_(False)
        self.blocks = list(self.model.encoder.layer)
        self._stack = Stack(self.blocks, special=1, runner=fastest_runner(weights))
        self._patches, self._width = 2 * tokens_across, self.model.config.hidden_size

    def embed(self, pixels: Tensor, retention: float) -> Steps[Tensor]:
        """No patches are grouped: this is cheap, and decides where the tower's work goes."""
        side = self._patches * self.model.config.patch_size
        small = F.interpolate(pixels.float(), (side, side), mode="bicubic", antialias=True)
        x = self.model.embeddings(normalise(small, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        out = yield from self._stack(x, scored=True, lossy=retention < 1)
        assert out.score is not None
        state = torch.cat([self.model.layernorm(out.features), out.key, out.score[..., None]], -1)
        return pool_patches(state[:, 1:], self._patches, 2)

    def looks(self, states: Tensor) -> Tensor:
        return states[..., : self._width]

    def __call__(self, states: Tensor, retention: float, scored: bool) -> Steps[Encoding]:
        yield
        return Encoding(self.looks(states), states[..., self._width : -1], states[..., -1])
