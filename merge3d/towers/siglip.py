"""SmolVLM2's SigLIP tower and connector, on transformers' modules."""

from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.encoding import Encoding, normalise, pool_patches
from merge3d.layers.linear import pack_linears
from merge3d.layers.patches import run_layers
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights


class SigLIP:
    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        vision = copy(config.vision_config)
        vision._attn_implementation = IMPLEMENTATION
        self.model = weights.build(lambda: SmolVLMVisionTransformer(vision), "model.vision_model.")
        self.connector = weights.build(lambda: SmolVLMConnector(config), "model.connector.")
        pack_linears(self.model, vision.hidden_act)
        pack_linears(self.connector)
        self._side, self._dtype = vision.image_size // vision.patch_size, weights.dtype

    def __call__(self, pixels: Tensor, retention: float) -> Steps[Encoding]:
        every = pixels.new_ones(len(pixels), self._side, self._side, dtype=torch.bool)
        x = self.model.embeddings(normalise(pixels, [0.5] * 3, [0.5] * 3).to(self._dtype), every)
        layers = [partial(layer, attention_mask=None) for layer in self.model.encoder.layers]
        out = yield from run_layers(layers, x.contiguous(), retention, scored=True)
        pooled = out.map(lambda x: pool_patches(x, self._side, self.connector.scale_factor))
        return replace(pooled, features=self.connector(self.model.post_layernorm(out.features)))
