"""The model that vLLM runs for Qwen3.5, most of whose layers keep a state in place of keys."""

from typing import ClassVar

from merge3d_server.adapters.engine import HasInnerState, IsHybrid, model_class
from merge3d_server.engine.model import SceneModel

_STOCK = model_class("qwen3_5", "Qwen3_5ForCausalLM")


class RecurrentSceneModel(SceneModel, HasInnerState, IsHybrid):
    packed_modules_mapping: ClassVar = _STOCK.packed_modules_mapping
    get_mamba_state_dtype_from_config = _STOCK.get_mamba_state_dtype_from_config
    get_mamba_state_shape_from_config = _STOCK.get_mamba_state_shape_from_config
    get_mamba_state_copy_func = _STOCK.get_mamba_state_copy_func
