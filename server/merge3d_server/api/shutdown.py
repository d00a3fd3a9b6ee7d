"""How the server stops.

On a signal vLLM stops its engine first, which fails requests whose frames are still being decoded.
Here uvicorn goes first: it stops listening, and waits for every open request.
"""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

engine_died = threading.Event()
"""Set if the server stopped unasked. vLLM would exit with 0, and no supervisor would restart it."""


def drain_on_signals(app: FastAPI, seconds: int) -> None:
    inner, asked = app.router.lifespan_context, asyncio.Event()

    def stop() -> None:
        server = app.state.server
        server.config.timeout_graceful_shutdown = seconds
        server.should_exit, server.force_exit = True, asked.is_set()  # a second signal is final
        asked.set()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        async with inner(app):
            yield
        if not asked.is_set():
            engine_died.set()

    app.router.lifespan_context = lifespan
