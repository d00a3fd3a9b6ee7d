"""DINOv2 on each frame. It matches surfaces across views, and only guides the merge."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F
from transformers import Dinov2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.encoding import Encoding, normalise, pool_patches
from merge3d.layers.linear import pack_linears
from merge3d.layers.patches import run_layers
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights

CHECKPOINT = "facebook/dinov2-small"


class DINOv2:
    def __init__(self, tokens_across: int, weights: Weights) -> None:
        self.model = Dinov2Model.from_pretrained(
            CHECKPOINT, dtype=weights.dtype, attn_implementation=IMPLEMENTATION
        ).to(weights.device)
        pack_linears(self.model, self.model.config.hidden_act)
        self._patches = 2 * tokens_across

    def embed(self, pixels: Tensor, retention: float) -> Steps[Tensor]:
        side = self._patches * self.model.config.patch_size
        small = F.interpolate(pixels.float(), (side, side), mode="bicubic", antialias=True)
        x = self.model.embeddings(normalise(small, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        return (yield from run_layers(self.model.encoder.layer[:-1], x, retention, 1)).features

    def __call__(self, states: Tensor, retention: float, scored: bool) -> Steps[Encoding]:
        # Only the last layer is left, so that scores can be added to a known scene cheaply.
        out = yield from run_layers(self.model.encoder.layer[-1:], states, scored=scored)
        out = replace(out, features=self.model.layernorm(out.features))
        return out.map(lambda x: pool_patches(x[:, 1:], self._patches, 2))
