"""The vLLM plugin. Each folder is a process: `api`, then `encoding`, then vLLM's `engine`."""

import logging
import os
from multiprocessing.util import register_after_fork

MODE = "merge3d"  # the name of the plugin, and of its tokenizer mode
ARCHITECTURE = "Merge3D"  # a checkpoint's own architecture stays with stock vLLM
SERVING = "MERGE3D_SERVING"  # a variable that is set in the processes of `merge3d serve`
BLOCKTIME = "MERGE3D_KMP_BLOCKTIME"  # a variable that keeps a copy of KMP_BLOCKTIME


def register() -> None:
    """vLLM calls this in each of its processes, whatever model it serves."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    from merge3d_server.engine.config import SceneConfig
    from merge3d_server.engine.item import share_rows
    from merge3d_server.watchdog import end_with_parent

    ModelRegistry.register_model(ARCHITECTURE, "merge3d_server.engine.model:SceneModel")
    MODELS_CONFIG_MAP[ARCHITECTURE] = SceneConfig
    RENDERER_REGISTRY.register(MODE, "merge3d_server.api.renderer", "SceneRenderer")
    TokenizerRegistry.register(MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")
    share_rows()
    if SERVING in os.environ:
        end_with_parent()
        register_after_fork(end_with_parent, lambda _: end_with_parent())
    # When a step fails vLLM logs its inputs. The one line that would print a scene is left out.
    crash_report = logging.getLogger("vllm.logging_utils.dump_input")
    crash_report.addFilter(lambda record: "scene_rows" not in record.getMessage())
