"""Qwen3.5 and its successors: Qwen3-VL's tower and prompt, before mostly linear attention."""

from functools import partial

from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from merge3d.backbones.backbone import Family
from merge3d.backbones.qwen import QwenLayout
from merge3d.towers.qwen3 import Qwen3Tower

_tower = partial(Qwen3Tower, module=Qwen3_5VisionModel)
QWEN3_5 = Family(QwenLayout, _tower, "Qwen3_5ForCausalLM", recurrent=True)
QWEN3_5_MOE = Family(QwenLayout, _tower, "Qwen3_5MoeForCausalLM", recurrent=True)
