"""The vLLM plugin. A request passes `api`, `prompting`, `encoding` and vLLM's `engine`."""

import logging
import os
from multiprocessing.util import register_after_fork

MODE = "merge3d"  # the name of the plugin, and of its tokenizer mode
ARCHITECTURE = "Merge3D"  # a checkpoint's own architecture stays with stock vLLM
RECURRENT_ARCHITECTURE = "Merge3DRecurrent"  # vLLM asks the class whether it has such layers
SERVING = "MERGE3D_SERVING"  # a variable that is set in the processes of `merge3d serve`
BLOCKTIME = "MERGE3D_KMP_BLOCKTIME"  # a variable that keeps a copy of KMP_BLOCKTIME


def register() -> None:
    """vLLM calls this in each of its processes, whatever model it serves."""
    from merge3d_server.adapters.engine import register_model, share_rows
    from merge3d_server.engine.config import SceneConfig
    from merge3d_server.watchdog import end_with_parent

    renderer = "merge3d_server.prompting.renderer", "SceneRenderer"
    models = {
        ARCHITECTURE: "merge3d_server.engine.model:SceneModel",
        RECURRENT_ARCHITECTURE: "merge3d_server.engine.recurrent:RecurrentSceneModel",
    }
    register_model(models, SceneConfig, renderer)
    share_rows()
    if SERVING in os.environ:
        end_with_parent()
        register_after_fork(end_with_parent, lambda _: end_with_parent())
    # When a step fails vLLM logs its inputs. The one line that would print a scene is left out.
    crash_report = logging.getLogger("vllm.logging_utils.dump_input")
    crash_report.addFilter(lambda record: "scene_rows" not in record.getMessage())
