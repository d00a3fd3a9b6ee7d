"""All that the engine's processes use of vLLM, and the form in which a prompt reaches them."""

from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

from blake3 import blake3
from vllm import ModelRegistry
from vllm.inputs import mm_input
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.multimodal import inputs
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import TokenizerRegistry
from vllm.v1.request import Request

from merge3d.prompt import Segment
from merge3d_server import MODE

# Each is imported at its first use: importing the CPU's worker would patch a GPU's process.
BORROWED = {
    "vllm": ["ir"],
    "vllm.distributed": ["get_pp_group"],
    "vllm.forward_context": ["get_forward_context", "override_forward_context"],
    "vllm.model_executor.layers.activation": ["SiluAndMul"],
    "vllm.model_executor.layers.attention": ["Attention"],
    "vllm.model_executor.layers.layernorm": ["RMSNorm"],
    "vllm.model_executor.layers.mamba.mamba_utils": ["is_conv_state_dim_first"],
    "vllm.model_executor.models.interfaces": [
        "HasInnerState",
        "IsHybrid",
        "SupportsMRoPE",
        "SupportsMultiModal",
        "SupportsPP",
    ],
    "vllm.model_executor.models.utils": [
        "WeightsMapper",
        "_merge_multimodal_embeddings",
        "init_vllm_registered_model",
        "maybe_prefix",
    ],
    "vllm.multimodal": ["MULTIMODAL_REGISTRY"],
    "vllm.multimodal.processing": ["BaseMultiModalProcessor", "BaseProcessingInfo"],
    "vllm.sequence": ["IntermediateTensors"],
    "vllm.v1.core.sched.scheduler": ["Scheduler"],
    "vllm.v1.worker.cpu_worker": ["CPUWorker"],
}


def __getattr__(name: str) -> Any:
    for module, names in BORROWED.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(name)


def model_class(file: str, name: str) -> Any:
    return getattr(import_module(f"vllm.model_executor.models.{file}"), name)


def register_model(models: dict[str, str], config: type, renderer: tuple[str, str]) -> None:
    for architecture, model in models.items():
        ModelRegistry.register_model(architecture, model)
        MODELS_CONFIG_MAP[architecture] = config
    RENDERER_REGISTRY.register(MODE, *renderer)
    TokenizerRegistry.register(MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")


def engine_input(ids: list[int], segments: list[Segment]) -> dict[str, Any]:
    """Each segment is one multimodal item. Only blocks that overlap an item carry its hash."""
    items, hashes, places = [], [], []
    for segment in segments:
        rows = inputs.MultiModalFieldElem(segment.rows, inputs.MultiModalBatchedField())
        # Only what is kept on the CPU survives a prefix hit on the whole item.
        on_cpu = inputs.MultiModalBatchedField(keep_on_cpu=True)
        positions = inputs.MultiModalFieldElem(segment.positions, on_cpu)
        items.append(inputs.MultiModalKwargsItem(scene_rows=rows, scene_positions=positions))
        layout = segment.positions.numpy().tobytes()
        hashes.append(blake3(segment.key.encode() + layout).hexdigest())
        places.append(inputs.PlaceholderRange(segment.start, len(segment.visual), segment.visual))
    return mm_input(
        prompt_token_ids=ids,
        mm_kwargs=inputs.MultiModalKwargsItems({"image": items}),
        mm_hashes={"image": hashes},
        mm_placeholders={"image": places},
    )


@cache
def share_rows() -> None:
    """Have the engine hold one copy of a segment, for all the requests that bring it."""
    build, held = Request.from_engine_core_request, WeakValueDictionary[str, Any]()

    def sharing(request: Any, *args: Any, **keywords: Any) -> Any:
        for item in request.mm_features or ():
            if item.data and "scene_rows" in item.data:
                item.data = held.setdefault(item.identifier, item.data)
        return build(request, *args, **keywords)

    Request.from_engine_core_request = sharing
