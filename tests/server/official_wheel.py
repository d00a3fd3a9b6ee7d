"""Run by a Python that holds the official vLLM: a chat request as far as the engine's door."""

import asyncio
import json
import sys
from importlib.metadata import version
from types import SimpleNamespace

import vllm.platforms
from fastapi import FastAPI
from vllm.platforms.cpu import CpuPlatform

# With no GPU the wheel finds no platform, and its configuration needs one.
vllm.platforms._current_platform = CpuPlatform()


def main(model):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.launchers.app import build_app
    from vllm.renderers import renderer_from_config
    from vllm.renderers.online_renderer import OnlineRenderer
    from vllm.v1.engine.input_processor import InputProcessor

    from merge3d_server.api.app import Endpoints
    from merge3d_server.api.chat import ChatRequest
    from merge3d_server.flags import parse
    from merge3d_server.prompting.turns import read_messages

    args = parse([model])
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    renderer, app = renderer_from_config(config), build_app(args, ("generate",))
    request = ChatRequest(messages=json.load(sys.stdin), merge3d={"retention": 0.1})

    async def tasks():
        return ("generate",)

    async def render():
        """All of the API process is real. Only the engine, which needs a GPU, is absent."""
        bare, endpoints = FastAPI(), Endpoints()
        state = bare.state
        state.engine_client = SimpleNamespace(
            model_config=config.model_config,
            renderer=renderer,
            input_processor=InputProcessor(config, renderer),
            get_supported_tasks=tasks,
        )
        state.openai_serving_chat = SimpleNamespace(
            default_sampling_params={}, override_max_tokens=None
        )
        state.online_renderer = OnlineRenderer(
            model_config=config.model_config,
            renderer=renderer,
            request_logger=None,
            chat_template=args.chat_template,
            chat_template_content_format="auto",
        )
        endpoints.attach_router(bare)
        await endpoints.init_state(state.engine_client, state, args)

        async def write(messages, engine):
            await state.services.prompts.build(*read_messages(messages), request.merge3d, engine)

        with state.services.hook.using(request, write):
            return await state.online_renderer.render_chat(request)

    (prompt,) = asyncio.run(render())[1]
    found = {
        "version": version("vllm"),
        "rows": len(prompt["mm_kwargs"]["image"][0]["scene_rows"].data),
        "routes": [route.path for route in app.routes],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
