"""One adapter per model family."""

from transformers import PreTrainedConfig

from merge3d.backbones.base import Backbone
from merge3d.backbones.smolvlm import SmolVLM
from merge3d.backbones.vgllm import VGLLM
from merge3d.layers.weights import CheckpointError
from merge3d.models import VGLLM_ARCHITECTURE


def backbone_class(config: PreTrainedConfig) -> type[Backbone]:
    if config.model_type == "smolvlm":
        return SmolVLM
    if VGLLM_ARCHITECTURE in (config.architectures or ()):
        return VGLLM
    raise CheckpointError(
        f"{config.architectures or config.model_type} is not supported: use VG-LLM or SmolVLM2"
    )
