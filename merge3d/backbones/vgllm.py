"""VG-LLM: Qwen2.5-VL's tokens plus VGGT's features, from either of the authors' two layouts."""

from PIL import Image, ImageOps
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import PreTrainedConfig

from merge3d.backbones.backbone import Family
from merge3d.backbones.layout import FRAME_TOKENS, Layout, Size
from merge3d.errors import CheckpointError
from merge3d.geometry.aggregator import HEAD_WIDTH, PATCH, VGGTConfig
from merge3d.geometry.vggt import SIDE, FusedVGGT, Parts
from merge3d.layers.weights import Weights
from merge3d.scene import Frame, Shape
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
    cell, largest, box = 2 * PATCH, (SIDE, SIDE), "bbox_3d"
    joint = crops = True

    def __init__(self, config: PreTrainedConfig, frame_tokens: int = FRAME_TOKENS) -> None:
        super().__init__(config)
        vggt_parts(config)  # refuses an unsupported checkpoint before its weights are downloaded

    def shape(self, size: Size) -> Shape:
        return min(_height(size), SIDE), SIDE

    def prepare(self, image: Image.Image, size: Size | None = None) -> Frame:
        if (height := _height(size or image.size)) <= SIDE:
            return Frame(pil_to_tensor(_resized(image, SIDE, height)))
        width = max(1, round(image.width * SIDE / image.height))
        whole, left = Image.new("RGB", (SIDE, SIDE), "white"), (SIDE - width) // 2
        whole.paste(_resized(image, width, SIDE), (left, 0))
        excess = max(0, image.height - 4 * image.width) // 2  # a sliver would grow without bound
        middle = ImageOps.crop(image, (0, excess)) if excess else image
        tall = _resized(middle, SIDE, _height(middle.size) if excess else height)
        top, scale = (tall.height - SIDE) // 2, tall.height / middle.height
        window = 0, -top - excess * scale, SIDE, image.height * scale
        cropped = Frame(pil_to_tensor(tall)[:, top : top + SIDE], window=window)
        return Frame(pil_to_tensor(whole), cropped, (left, 0, width, SIDE))

    def padded(self, shapes: list[Shape]) -> list[Shape]:
        return [max(shapes)] * len(shapes)  # VGGT takes frames of one shape


def _height(size: Size) -> int:
    return PATCH * max(2, round(size[1] * (SIDE / size[0]) / PATCH))


def _resized(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _vggt(config: PreTrainedConfig, weights: Weights) -> FusedVGGT:
    return FusedVGGT(vggt_parts(config), config.vision_config.out_hidden_size, weights)


VGLLM = Family(VGLLMLayout, QwenTower, "Qwen2ForCausalLM", fused=_vggt)
