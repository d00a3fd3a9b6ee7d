"""One file per model family, and the one place that chooses between them."""

from transformers import PreTrainedConfig

from merge3d.backbones.backbone import Family
from merge3d.backbones.qwen import QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE
from merge3d.backbones.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from merge3d.backbones.smolvlm import SMOLVLM
from merge3d.backbones.vgllm import VGLLM
from merge3d.errors import CheckpointError

FAMILIES = {
    "SmolVLMForConditionalGeneration": SMOLVLM,
    "Qwen2_5_VLForConditionalGenerationWithVGGT": VGLLM,
    "Qwen2_5_VLForConditionalGeneration": QWEN2_5_VL,
    "Qwen3VLForConditionalGeneration": QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": QWEN3_VL_MOE,
    "Qwen3_5ForConditionalGeneration": QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": QWEN3_5_MOE,
}
CPU_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
GPU_MODEL = "zd11024/vgllm-qa-vggt-4b"


def family_of(config: PreTrainedConfig) -> Family:
    for architecture in config.architectures or ():
        if architecture in FAMILIES:
            return FAMILIES[architecture]
    raise CheckpointError(
        f"{config.architectures or config.model_type} is not supported: "
        "use Qwen3.5, Qwen3-VL, Qwen2.5-VL, VG-LLM or SmolVLM2"
    )
