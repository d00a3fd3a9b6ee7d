"""Run by a Python that holds the official vLLM: a chat request as far as the engine's door."""

import asyncio
import json
import sys
from importlib.metadata import version

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

# With no GPU the wheel finds no platform, and its configuration needs one.
vllm.platforms._current_platform = CpuPlatform()


def main(model):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.launchers.app import build_app
    from vllm.renderers import ChatParams, renderer_from_config

    from merge3d_server.serve import parse

    args = parse([model])
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    params = ChatParams(chat_template_kwargs={"merge3d": {"retention": 0.1}})
    rendering = renderer_from_config(config).render_chat_async([json.load(sys.stdin)], params)
    (prompt,) = asyncio.run(rendering)[1]
    found = {
        "version": version("vllm"),
        "rows": prompt["mm_placeholders"]["image"][0].length,
        "routes": [route.path for route in build_app(args, ("generate",)).routes],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
