"""Qwen3-VL and Qwen2.5-VL as they are. Each frame keeps its own shape."""

import math
from dataclasses import replace

from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import PreTrainedConfig, Qwen2VLImageProcessor
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from merge3d.backbones.backbone import Family
from merge3d.backbones.layout import FRAME_TOKENS, Layout, Size
from merge3d.scene import Frame, Shape
from merge3d.towers.qwen import QwenTower
from merge3d.towers.qwen3 import Qwen3Tower

SLIVER = 199  # the processor refuses a frame whose sides are further apart


class QwenLayout(Layout):
    def __init__(self, config: PreTrainedConfig, frame_tokens: int = FRAME_TOKENS) -> None:
        super().__init__(config)
        revision = getattr(config, "_commit_hash", None)
        processor = Qwen2VLImageProcessor.from_pretrained(config.name_or_path, revision=revision)
        self.cell = config.vision_config.patch_size * config.vision_config.spatial_merge_size
        self._filter = pil_torch_interpolation_mapping[processor.resample]
        self._most = most = max(1, min(frame_tokens, processor.size.longest_edge // self.cell**2))
        self._pixels = min(processor.size.shortest_edge, most * self.cell**2), most * self.cell**2
        rows = max(rows for rows in range(1, math.isqrt(most) + 1) if most % rows == 0)
        self.largest = rows * self.cell, most // rows * self.cell

    def shape(self, size: Size) -> Shape:
        width, height = (min(side, SLIVER * min(size)) for side in size)
        grid = [side // self.cell for side in smart_resize(height, width, self.cell, *self._pixels)]
        while math.prod(grid) > self._most:  # the processor rounds up a side that is short
            grid[grid.index(max(grid))] -= 1
        return grid[0] * self.cell, grid[1] * self.cell

    def prepare(self, image: Image.Image, size: Size | None = None) -> Frame:
        return Frame(resize(pil_to_tensor(image), self.shape(size or image.size), self._filter))


class ResizedBoxes(QwenLayout):
    def box_units(self, size: Size) -> Size:
        return self.shape(size)[::-1]


QWEN2_5_VL = Family(ResizedBoxes, QwenTower, "Qwen2ForCausalLM")
QWEN3_VL = Family(
    QwenLayout, Qwen3Tower, "Qwen3ForCausalLM", deep_language=("qwen3_vl", "Qwen3LLMForCausalLM")
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    language="Qwen3MoeForCausalLM",
    deep_language=("qwen3_vl_moe", "Qwen3MoeLLMForCausalLM"),
)
