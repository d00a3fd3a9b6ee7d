"""VG-LLM: Qwen2.5-VL's tokens plus VGGT's features, from either of the authors' two layouts."""

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import PreTrainedConfig

from merge3d.backbones.backbone import Backbone
from merge3d.backbones.layout import Layout
from merge3d.errors import CheckpointError
from merge3d.geometry.aggregator import HEAD_WIDTH, PATCH, VGGTConfig
from merge3d.geometry.vggt import SIDE, VGGT, Parts
from merge3d.layers.weights import Weights
from merge3d.scene import Frame
from merge3d.towers.qwen import QwenTower

_SUPPORTED = {
    "geometry_encoder_type": "vggt",
    "geometry_merger_type": "mlp",
    "feature_fusion_method": "add",
}


def vggt_parts(config: PreTrainedConfig) -> Parts:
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
        width, prefix = values.get("geometry_merger_hidden_dim", 4096), "geometry_encoder.vggt."
        return Parts(prefix + "aggregator.", "geometry_merger.", width, vggt, reference)
    if values.get("use_vggt_feature"):
        width = values.get("vggt_merger_hidden_dim", 4096)
        return Parts("vggt.aggregator.", "merger.", width, vggt, reference)
    raise CheckpointError("neither use_geometry_encoder nor use_vggt_feature is set")


class VGLLMLayout(Layout):
    side = SIDE
    cell = 2 * PATCH

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        vggt_parts(config)  # refuses an unsupported checkpoint before its weights are downloaded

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

    def frame_positions(self, rows: int, columns: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).T


def _height(image: Image.Image) -> int:
    return PATCH * max(2, round(image.height * (SIDE / image.width) / PATCH))


def _to_width(image: Image.Image) -> Image.Image:
    return image.resize((SIDE, _height(image)), Image.Resampling.BICUBIC)


class VGLLM(Backbone):
    architecture = "Qwen2_5_VLForConditionalGenerationWithVGGT"
    checkpoint = "zd11024/vgllm-qa-vggt-4b"
    language = "Qwen2ForCausalLM", "model."
    layout_class = VGLLMLayout
    fuses = True

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.tower = QwenTower(config, weights)
        self.geometry = VGGT(vggt_parts(config), config.vision_config.out_hidden_size, weights)
