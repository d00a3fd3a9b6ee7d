"""SmolVLM2, with DINOv2 to guide the merge. Nothing is fused: the tokens are SmolVLM2's own."""

from copy import copy
from dataclasses import replace
from functools import partial

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import Dinov2Model, PreTrainedConfig
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, SizeDict
from transformers.models.smolvlm.image_processing_smolvlm import SmolVLMImageProcessor
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from merge3d.backbones.base import Backbone, Layout, pool_patches
from merge3d.layers.attention import IMPLEMENTATION
from merge3d.layers.linear import pack_linears
from merge3d.layers.patches import run_layers
from merge3d.layers.weights import Weights
from merge3d.merge.signals import Encoding
from merge3d.models import SMOLVLM_GEOMETRY
from merge3d.scene import Frame
from merge3d.terms import Fit, InputError


class SmolVLMLayout(Layout):
    around = ["<fake_token_around_image>", "<global-img>"], ["<fake_token_around_image>"]

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.side = config.vision_config.image_size
        self.cell = config.vision_config.patch_size * config.scale_factor
        self._resize = partial(SmolVLMImageProcessor().resize, resample=Image.Resampling.LANCZOS)

    def prepare(self, image: Image.Image) -> Frame:
        # The model's own two steps with tiling off. One step would give slightly other pixels.
        pixels = self._resize(pil_to_tensor(image), SizeDict(longest_edge=4 * self.side))
        return Frame(self._resize(pixels, SizeDict(height=self.side, width=self.side)))

    def frame_positions(self, height: int) -> Tensor:
        return torch.arange(self.tokens(height)).expand(3, -1)

    def check(self, fit: Fit) -> None:
        if fit != "pad":
            raise InputError("fit=crop is for VG-LLM only: SmolVLM2 always sees the whole view")


class SmolVLM(Backbone):
    layout_class = SmolVLMLayout

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        vision = copy(config.vision_config)
        vision._attn_implementation = IMPLEMENTATION
        self.tower = weights.build(lambda: SmolVLMVisionTransformer(vision), "model.vision_model.")
        self.connector = weights.build(lambda: SmolVLMConnector(config), "model.connector.")
        self.dino = Dinov2Model.from_pretrained(
            SMOLVLM_GEOMETRY, dtype=self.dtype, attn_implementation=IMPLEMENTATION
        ).to(self.device)
        pack_linears(self.tower, vision.hidden_act)
        pack_linears(self.connector)
        pack_linears(self.dino, self.dino.config.hidden_act)
        self._patches = vision.image_size // vision.patch_size
        self._dino_patches = 2 * self.layout.grid(self.layout.side)[1]

    def encode_2d(self, pixels: Tensor, retention: float) -> Encoding:
        every = pixels.new_ones(len(pixels), self._patches, self._patches, dtype=torch.bool)
        x = self.tower.embeddings(self.normalise(pixels, [0.5] * 3, [0.5] * 3), every)
        layers = [partial(layer, attention_mask=None) for layer in self.tower.encoder.layers]
        out = run_layers(layers, x.contiguous(), retention, scored=True)
        pooled = out.map(lambda x: pool_patches(x, self._patches, self.connector.scale_factor))
        return replace(pooled, features=self.connector(self.tower.post_layernorm(out.features)))

    def embed_3d(self, pixels: Tensor, retention: float) -> Tensor:
        side = self._dino_patches * self.dino.config.patch_size
        small = F.interpolate(pixels.float(), (side, side), mode="bicubic", antialias=True)
        x = self.dino.embeddings(self.normalise(small, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        return run_layers(self.dino.encoder.layer[:-1], x, retention, special=1).features

    def encode_3d(self, states: Tensor, retention: float, scored: bool) -> Encoding:
        # Only the last layer is left, so that scores can be added to a known scene cheaply.
        out = run_layers(self.dino.encoder.layer[-1:], states, scored=scored)
        out = replace(out, features=self.dino.layernorm(out.features))
        return out.map(lambda x: pool_patches(x[:, 1:], self._dino_patches, 2))

    def fuse(self, features_2d: Tensor, features_3d: Tensor) -> Tensor:
        return features_2d
