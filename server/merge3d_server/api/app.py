"""What the plugin does to vLLM's FastAPI app."""

import asyncio
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from merge3d.errors import InputError
from merge3d.media.images import pillow_limit
from merge3d_server import MODE
from merge3d_server.adapters.api import AuthenticationMiddleware, api_keys
from merge3d_server.api import chat, docs, edits, locate, merges, models, objects, pictures, scenes
from merge3d_server.api.access import PLAYGROUND, AccessCheck
from merge3d_server.api.admission import Admission
from merge3d_server.api.errors import STATUSES, error_response, explain
from merge3d_server.api.services import Services
from merge3d_server.api.shutdown import faults, supervise
from merge3d_server.encoding.handle import EncoderError
from merge3d_server.settings import Settings

# vLLM's other routes would ignore the options, skip the checks on frames, or change the engine.
KEPT_ROUTES = {
    *("/health", "/version", "/load", "/metrics", "/detokenize"),
    *("/openapi.json", "/static"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


class Endpoints:
    name = MODE
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        self._app = app
        app.title = "Merge3D server"
        # vLLM adds its own handlers after this call, and builds the stack before `init_state`.
        app.build_middleware_stack = partial(_guarded_stack, app)  # type: ignore[method-assign]
        app.router.routes[:] = [r for r in app.routes if getattr(r, "path", "") in KEPT_ROUTES]
        for module in (chat, scenes, edits, pictures, merges, locate, objects, models):
            app.include_router(module.router)
        app.openapi = partial(docs.schema, app)  # type: ignore[method-assign]
        app.add_route("/docs", docs.page)
        for file in PLAYGROUND.iterdir():
            path = "/" if file.name == "index.html" else f"/{file.name}"
            app.add_route(path, partial(_page, file))

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        torch.set_num_threads(1)  # frames are resized side by side, one thread each
        state.services = services = Services(state, args)
        Image.MAX_IMAGE_PIXELS = pillow_limit(services.settings.max_frame_pixels)
        for handle in services.encoders.handles:
            await asyncio.wrap_future(handle.ready)
        supervise(self._app, args.shutdown_timeout, services.settings.hang_seconds)


def _guarded_stack(app: FastAPI) -> ASGIApp:
    """The app's middleware and error handlers, with ours in place of vLLM's."""
    args = app.state.args
    settings = Settings.model_validate_json(args.hf_overrides.get("merge3d", "{}"))
    app.exception_handlers |= {
        **dict.fromkeys(STATUSES, lambda _, error: explain(error)),
        EncoderError: lambda _, error: error_response(
            503, f"{faults[0] if faults else error}; try again shortly"
        ),
        HTTPException: lambda _, error: explain(error),
        RequestValidationError: _invalid,
    }
    replaced = AuthenticationMiddleware, AccessCheck, Admission
    app.user_middleware[:] = [entry for entry in app.user_middleware if entry.cls not in replaced]
    # Inside CORS, which answers a browser's preflight without a key.
    cors = [entry.cls is CORSMiddleware for entry in app.user_middleware].index(True)
    hosts = [args.host or "", *settings.allowed_hosts]
    access = Middleware(AccessCheck, api_keys(args), args.allowed_origins, hosts)
    app.user_middleware[cors + 1 : cors + 1] = access, Middleware(Admission, settings)
    return FastAPI.build_middleware_stack(app)


async def _page(file: Path, request: Request) -> Response:
    return FileResponse(file, headers=PAGE_HEADERS)


def _invalid(request: Request, invalid: RequestValidationError) -> Response:
    """One line per fault. vLLM's report would echo the input, frames and all."""
    faults = []
    for fault in invalid.errors()[:5]:
        cause = fault.get("ctx", {}).get("error")
        where = ".".join(str(step) for step in fault["loc"][1:] if "[" not in str(step))
        own = isinstance(cause, InputError)
        faults.append(str(cause) if own else f"{where or 'body':.80}: {fault['msg']:.300}")
    return error_response(400, "; ".join(faults))
