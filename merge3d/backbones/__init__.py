"""One file per model family, and the one place that chooses between them."""

from transformers import PreTrainedConfig

from merge3d.backbones.backbone import Backbone
from merge3d.backbones.smolvlm import SmolVLM
from merge3d.backbones.vgllm import VGLLM
from merge3d.errors import CheckpointError


def backbone_class(config: PreTrainedConfig) -> type[Backbone]:
    for backbone in (SmolVLM, VGLLM):
        if backbone.architecture in (config.architectures or ()):
            return backbone
    raise CheckpointError(
        f"{config.architectures or config.model_type} is not supported: use VG-LLM or SmolVLM2"
    )
