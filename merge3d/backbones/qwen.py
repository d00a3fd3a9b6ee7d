"""Qwen3-VL and Qwen2.5-VL as they are. Each frame keeps its own shape."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import (
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
    Qwen3VLVideoProcessor,
)
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import (
    smart_resize as smart_resize_video,
)

from merge3d.backbones.backbone import Family
from merge3d.backbones.layout import FRAME_TOKENS, Layout, Size
from merge3d.prompt import Clip, FrameTokens, time_label
from merge3d.scene import Frame, Shape
from merge3d.towers.qwen import QwenTower
from merge3d.towers.qwen3 import Qwen3Tower

SLIVER = 199  # the processor refuses a frame whose sides are further apart


class QwenLayout(Layout):
    """Qwen3-VL's."""

    box_angles = "xyz"
    _video_processor = Qwen3VLVideoProcessor

    def __init__(self, config: PreTrainedConfig, frame_tokens: int = FRAME_TOKENS) -> None:
        super().__init__(config)
        self._config, self.video_id = config, config.video_token_id
        processor = self._processor(Qwen2VLImageProcessor)
        self.cell = config.vision_config.patch_size * config.vision_config.spatial_merge_size
        self._filter = pil_torch_interpolation_mapping[processor.resample]
        self._most = most = max(1, min(frame_tokens, processor.size.longest_edge // self.cell**2))
        self._pixels = min(processor.size.shortest_edge, most * self.cell**2), most * self.cell**2
        rows = max(rows for rows in range(1, math.isqrt(most) + 1) if most % rows == 0)
        self.largest = rows * self.cell, most // rows * self.cell
        self._video = self._processor(self._video_processor)

    def shape(self, size: Size) -> Shape:
        return self._capped(smart_resize(*_not_a_sliver(size), self.cell, *self._pixels))

    def video_sample(self, frames: int, seconds: float, most: int) -> list[int] | None:
        """Qwen3-VL's takes two a second. Qwen2.5-VL's takes all that it is given."""
        rule = self._video
        if not (rule.do_sample_frames and rule.fps):
            return None
        count = min(max(int(seconds * rule.fps + 1e-6), rule.min_frames), most)
        return np.linspace(0, frames - 1, count).round().astype(int).tolist()

    def video_shape(self, size: Size, count: int) -> Shape:
        """The processor's limits are for all the frames together."""
        least, most = self._video.size.shortest_edge, self._video.size.longest_edge
        shape = smart_resize_video(count, *_not_a_sliver(size), 2, self.cell, least, most)
        return shape if math.prod(shape) <= self._pixels[1] else self.shape(size)

    def prepare(self, image: Image.Image, size: Size | None = None) -> Frame:
        return Frame(self.resized(image, self.shape(size or image.size)))

    def resized(self, image: Image.Image, shape: Shape) -> Tensor:
        return resize(pil_to_tensor(image), shape, self._filter)

    def write_clip(
        self, clip: Clip, grid: Shape, tokenizer: PreTrainedTokenizerBase
    ) -> list[int | FrameTokens]:
        config = self._config
        pair = FrameTokens.of(config.video_token_id, self.frame_positions(*grid))
        pieces: list[int | FrameTokens] = []
        for time in clip.times:
            pieces += tokenizer.encode(time_label(time), add_special_tokens=False)
            pieces += config.vision_start_token_id, pair, config.vision_end_token_id
        return pieces

    def _processor(self, kind: Any) -> Any:
        revision = getattr(self._config, "_commit_hash", None)
        return kind.from_pretrained(self._config.name_or_path, revision=revision)

    def _capped(self, shape: Shape) -> Shape:
        grid = [side // self.cell for side in shape]
        while math.prod(grid) > self._most:  # the processor rounds up a side that is short
            grid[grid.index(max(grid))] -= 1
        return grid[0] * self.cell, grid[1] * self.cell


class Qwen25Layout(QwenLayout):
    _video_processor = Qwen2VLVideoProcessor
    box_angles = Layout.box_angles  # it has no 3D boxes of its own

    def box_units(self, size: Size) -> Size:
        return self.shape(size)[::-1]

    def video_shape(self, size: Size, count: int) -> Shape:
        most = min(self._video.size.longest_edge, self._pixels[1])
        least = min(self._video.size.shortest_edge, most)
        return self._capped(smart_resize(*_not_a_sliver(size), self.cell, least, most))

    def write_clip(
        self, clip: Clip, grid: Shape, tokenizer: PreTrainedTokenizerBase
    ) -> list[int | FrameTokens]:
        """Time is the positions' first axis. As in transformers, text goes on by the others."""
        interval = self._config.vision_config.tokens_per_second * torch.tensor(clip.step)
        pieces: list[int | FrameTokens] = []
        for place, time in enumerate((torch.arange(len(clip.times)) * interval).long(), 1):
            positions = self.frame_positions(*grid)
            positions[0] = time
            advance = max(grid) if place == len(clip.times) else 0
            pieces.append(FrameTokens(self._config.video_token_id, positions, advance))
        return pieces


def _not_a_sliver(size: Size) -> Shape:
    width, height = (min(side, SLIVER * min(size)) for side in size)
    return height, width


QWEN2_5_VL = Family(Qwen25Layout, QwenTower, "Qwen2ForCausalLM")
QWEN3_VL = Family(
    QwenLayout, Qwen3Tower, "Qwen3ForCausalLM", deep_language=("qwen3_vl", "Qwen3LLMForCausalLM")
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    language="Qwen3MoeForCausalLM",
    deep_language=("qwen3_vl_moe", "Qwen3MoeLLMForCausalLM"),
)
