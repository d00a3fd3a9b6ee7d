"""The vLLM plugin. Files named `vllm_*` and `serve` hold all that depends on vLLM's internals."""

import logging

MODE = "merge3d"  # the name of the plugin, and of its tokenizer mode
SMOLVLM = "Merge3DSmolVLM"  # SmolVLM2's own architecture name stays with stock vLLM


def register() -> None:
    """vLLM calls this in each of its processes."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    from merge3d.models import VGLLM_ARCHITECTURE
    from merge3d_server.engine.config import SceneConfig

    for architecture, name in {SMOLVLM: "SmolVLMModel", VGLLM_ARCHITECTURE: "VGLLMModel"}.items():
        ModelRegistry.register_model(architecture, f"merge3d_server.engine.model:{name}")
        MODELS_CONFIG_MAP[architecture] = SceneConfig
    RENDERER_REGISTRY.register(MODE, "merge3d_server.api.renderer", "SceneRenderer")
    TokenizerRegistry.register(MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")
    # When a step fails, vLLM logs its inputs, pixel values included. The traceback remains.
    logging.getLogger("vllm.logging_utils.dump_input").addFilter(lambda _: False)
