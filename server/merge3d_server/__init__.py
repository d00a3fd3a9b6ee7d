"""The vLLM plugin. Each folder is a process: `api`, then `encoding`, then vLLM's `engine`."""

import logging

MODE = "merge3d"  # the name of the plugin, and of its tokenizer mode
ARCHITECTURE = "Merge3D"  # a checkpoint's own architecture stays with stock vLLM


def register() -> None:
    """vLLM calls this in each of its processes, whatever model it serves."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    from merge3d_server.engine.config import SceneConfig
    from merge3d_server.engine.item import share_rows

    ModelRegistry.register_model(ARCHITECTURE, "merge3d_server.engine.model:SceneModel")
    MODELS_CONFIG_MAP[ARCHITECTURE] = SceneConfig
    RENDERER_REGISTRY.register(MODE, "merge3d_server.api.renderer", "SceneRenderer")
    TokenizerRegistry.register(MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")
    share_rows()
    # When a step fails vLLM logs its inputs. The one line that would print a scene is left out.
    crash_report = logging.getLogger("vllm.logging_utils.dump_input")
    crash_report.addFilter(lambda record: "scene_rows" not in record.getMessage())
