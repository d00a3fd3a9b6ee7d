"""VG-LLM: Qwen2.5-VL's tokens plus VGGT's features, from either of the authors' two layouts."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import PreTrainedConfig
from transformers.image_utils import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from merge3d.backbones.base import Backbone, Layout, pool_patches
from merge3d.geometry.aggregator import HEAD_WIDTH, PATCH, SPECIAL, Aggregator, VGGTConfig
from merge3d.geometry.vggt import load_dino
from merge3d.layers.linear import pack_linears
from merge3d.layers.patches import run_layers
from merge3d.layers.weights import CheckpointError, Weights
from merge3d.merge.signals import Encoding
from merge3d.scene import Frame
from merge3d.towers.qwen import run_tower

SIDE = 518
_SUPPORTED = {
    "geometry_encoder_type": "vggt",
    "geometry_merger_type": "mlp",
    "feature_fusion_method": "add",
}


@dataclass(frozen=True)
class Geometry:
    """Where a checkpoint keeps VGGT and its projector, and how large they are."""

    prefix: str
    projector_prefix: str
    projector_width: int
    vggt: VGGTConfig
    reference: int  # the frame whose camera is the origin

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        values = config.to_dict()
        values = values["text_config"] | values  # transformers versions differ on where they go
        for key, supported in _SUPPORTED.items():
            if values.get(key, supported) != supported:
                raise CheckpointError(f"{key} is {values[key]!r}; only {supported!r} is supported")
        vggt = VGGTConfig(**values.get("vggt_config", {}))
        if vggt.embed_dim != HEAD_WIDTH * vggt.num_heads:
            raise CheckpointError(f"vggt_config must have heads of {HEAD_WIDTH} channels")
        reference = 0 if values.get("reference_frame", "first") == "first" else -1
        if values.get("use_geometry_encoder"):
            width = values.get("geometry_merger_hidden_dim", 4096)
            prefix = "geometry_encoder.vggt.aggregator."
            return cls(prefix, "geometry_merger.", width, vggt, reference)
        if values.get("use_vggt_feature"):
            width = values.get("vggt_merger_hidden_dim", 4096)
            return cls("vggt.aggregator.", "merger.", width, vggt, reference)
        raise CheckpointError("neither use_geometry_encoder nor use_vggt_feature is set")


class VGLLMLayout(Layout):
    side = SIDE
    cell = 2 * PATCH

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.geometry = Geometry.of(config)

    def prepare(self, image: Image.Image) -> Frame:
        if _height(image) <= SIDE:
            return Frame(pil_to_tensor(_to_width(image)))
        width = max(1, round(image.width * SIDE / image.height))
        whole = Image.new("RGB", (SIDE, SIDE), "white")
        whole.paste(image.resize((width, SIDE), Image.Resampling.BICUBIC), ((SIDE - width) // 2, 0))
        excess = max(0, image.height - 4 * image.width) // 2  # a sliver would grow without bound
        tall = _to_width(ImageOps.crop(image, (0, excess)) if excess else image)
        top = (tall.height - SIDE) // 2
        return Frame(pil_to_tensor(whole), Frame(pil_to_tensor(tall)[:, top : top + SIDE]))

    def frame_positions(self, height: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, (1, *self.grid(height)))).T


def _height(image: Image.Image) -> int:
    return PATCH * max(2, round(image.height * (SIDE / image.width) / PATCH))


def _to_width(image: Image.Image) -> Image.Image:
    return image.resize((SIDE, _height(image)), Image.Resampling.BICUBIC)


class Projector(nn.Module):
    """Each 2x2 square of VGGT's patches to one token of the language model's width."""

    def __init__(self, width: int, hidden: int, out: int) -> None:
        super().__init__()
        self.ln_q = nn.RMSNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(4 * width, hidden), nn.GELU(), nn.Linear(hidden, out))

    def forward(self, patches: Tensor, columns: int) -> Tensor:
        grid = self.ln_q(patches).unflatten(1, (-1, columns))
        squares = grid.unfold(1, 2, 2).unfold(2, 2, 2).permute(0, 1, 2, 4, 5, 3)
        return self.mlp(squares.flatten(3).flatten(1, 2))


class VGLLM(Backbone):
    layout_class = VGLLMLayout

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.geometry = geometry = Geometry.of(config)
        vision = copy(config.vision_config)
        vision._attn_implementation = "sdpa"
        self.tower = weights.build(
            lambda: Qwen2_5_VisionTransformerPretrainedModel(vision), "visual."
        )
        self.dino = load_dino(geometry.vggt, SIDE, weights, geometry.prefix + "patch_embed.")
        self.aggregator = weights.build(lambda: Aggregator(geometry.vggt), geometry.prefix)
        sizes = 2 * geometry.vggt.embed_dim, geometry.projector_width, vision.out_hidden_size
        self.projector = weights.build(lambda: Projector(*sizes), geometry.projector_prefix)
        for module in (self.tower, self.dino, self.aggregator, self.projector):
            pack_linears(module, "gelu")

    def encode_2d(self, pixels: Tensor, retention: float) -> Encoding:
        height, width = (self.layout.cell * n for n in self.layout.grid(pixels.shape[2]))
        pixels = self.normalise(pixels[..., :height, :width], OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        return run_tower(self.tower, pixels, retention)

    def embed_3d(self, pixels: Tensor, retention: float) -> Tensor:
        x = self.dino.embeddings(
            self.normalise(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        )
        x = run_layers(self.dino.encoder.layer, x, retention, SPECIAL).features
        return self.dino.layernorm(x[:, SPECIAL:])

    def encode_3d(self, states: Tensor, retention: float, scored: bool) -> Encoding:
        columns = SIDE // PATCH
        out = self.aggregator(states, columns, self.geometry.reference, retention, scored)
        pooled = out.map(lambda x: pool_patches(x, columns, 2))
        return replace(pooled, features=self.projector(out.features, columns))

    def fuse(self, features_2d: Tensor, features_3d: Tensor) -> Tensor:
        return features_2d + features_3d
