"""The names of the supported models."""

SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SMOLVLM_GEOMETRY = "facebook/dinov2-small"
VGLLM = "zd11024/vgllm-qa-vggt-4b"
VGLLM_ARCHITECTURE = "Qwen2_5_VLForConditionalGenerationWithVGGT"
