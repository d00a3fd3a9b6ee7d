"""SmolVLM2, with DINOv2 to guide the merge. Nothing is fused: the tokens are SmolVLM2's own."""

from functools import partial

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import PreTrainedConfig
from transformers.image_utils import SizeDict
from transformers.models.smolvlm.image_processing_smolvlm import SmolVLMImageProcessor

from merge3d.backbones.backbone import Backbone
from merge3d.backbones.layout import Layout
from merge3d.errors import InputError
from merge3d.geometry.dinov2 import DINOv2
from merge3d.layers.export import can_export
from merge3d.layers.weights import Weights
from merge3d.scene import Frame
from merge3d.towers.siglip import SigLIP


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

    def frame_positions(self, rows: int, columns: int) -> Tensor:
        return torch.arange(rows * columns).expand(3, -1)

    def check(self, fit: str) -> None:
        if fit != "pad":
            raise InputError("fit=crop is for VG-LLM only: SmolVLM2 always sees the whole view")


class SmolVLM(Backbone):
    architecture = "SmolVLMForConditionalGeneration"
    checkpoint = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    language = "LlamaForCausalLM", "model.text_model."
    layout_class = SmolVLMLayout

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.cold = can_export(weights)
        self.tower = SigLIP(config, weights)
        self.geometry = DINOv2(self.layout.side // self.layout.cell, weights)
