"""SmolVLM2, which sees each frame as one square."""

from functools import partial

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import PreTrainedConfig
from transformers.image_utils import SizeDict
from transformers.models.smolvlm.image_processing_smolvlm import SmolVLMImageProcessor

from merge3d.backbones.backbone import Family
from merge3d.backbones.layout import FRAME_TOKENS, Layout, Size
from merge3d.scene import Frame, Shape
from merge3d.towers.siglip import SigLIP


class SmolVLMLayout(Layout):
    miscopies = True
    around = ["<fake_token_around_image>", "<global-img>"], ["<fake_token_around_image>"]

    def __init__(self, config: PreTrainedConfig, frame_tokens: int = FRAME_TOKENS) -> None:
        super().__init__(config)
        self.side = config.vision_config.image_size
        self.largest = self.side, self.side
        self.cell = config.vision_config.patch_size * config.scale_factor
        self._resize = partial(SmolVLMImageProcessor().resize, resample=Image.Resampling.LANCZOS)

    def shape(self, size: Size) -> Shape:
        return self.largest

    def prepare(self, image: Image.Image, size: Size | None = None) -> Frame:
        # The model's own two steps with tiling off. One step would give slightly other pixels.
        pixels = self._resize(pil_to_tensor(image), SizeDict(longest_edge=4 * self.side))
        return Frame(self._resize(pixels, SizeDict(height=self.side, width=self.side)))

    def frame_positions(self, rows: int, columns: int) -> Tensor:
        return torch.arange(rows * columns).expand(3, -1)


SMOLVLM = Family(SmolVLMLayout, SigLIP, "LlamaForCausalLM")
