"""SmolVLM2's SigLIP tower and connector, on transformers' modules."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from merge3d.budget import GROUPED, WHOLE
from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.encoding import Encoding, normalise, pool_patches
from merge3d.layers.export import fastest_runner
from merge3d.layers.linear import dot_rows, pack_linears
from merge3d.layers.rotary import Rotary
from merge3d.layers.stack import Stack
from merge3d.layers.steps import Steps
from merge3d.layers.weights import Weights


class SigLIP:
    exported = True  # to OpenVINO, where that can run

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        vision = copy(config.vision_config)
        vision._attn_implementation = IMPLEMENTATION
        self.model = weights.build(lambda: SmolVLMVisionTransformer(vision), "model.vision_model.")
        self.connector = weights.build(lambda: SmolVLMConnector(config), "model.connector.")
        pack_linears(self.connector)
        # On a GPU, grouping patches takes longer than it saves.
        self.costs = GROUPED if weights.device.type == "cpu" else WHOLE
        self.rotaries: list[Rotary] = []
        self._stack = Stack(list(self.model.encoder.layers), None, runner=fastest_runner(weights))

        # transformers works out the positions in every call, and waits for the GPU as it does.
        self._patch, self._side = vision.patch_size, vision.image_size // vision.patch_size
        self._kernel = self.model.embeddings.patch_embedding.weight.flatten(1)
        blank = self._kernel.new_zeros(1, 3, vision.image_size, vision.image_size)
        every = blank.new_ones(1, self._side, self._side, dtype=torch.bool)
        self._offsets = self.model.embeddings(blank, every).contiguous()

    def __call__(self, pixels: Tensor, share: float) -> Steps[Encoding]:
        patches = pixels.unfold(2, self._patch, self._patch).unfold(3, self._patch, self._patch)
        patches = normalise(patches.permute(0, 2, 3, 1, 4, 5).flatten(1, 2), [0.5] * 3, [0.5] * 3)
        x = dot_rows(patches.flatten(2).to(self._kernel.dtype), self._kernel) + self._offsets
        out = yield from self._stack(x, share, scored="later")
        features = self.connector(self.model.post_layernorm(out.features))
        unpooled = replace(out, features=out.key)
        pooled = unpooled.map(lambda x: pool_patches(x, self._side, self.connector.scale_factor))
        return replace(pooled, features=features)
