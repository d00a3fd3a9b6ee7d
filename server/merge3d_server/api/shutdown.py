"""How the server stops.

On a signal vLLM stops its engine first, which fails requests whose frames are still being encoded.
Here uvicorn goes first: it stops listening, and waits for every open request.
"""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

LAST_WORDS_SECONDS = 5  # for open requests to get their errors, once nothing can serve them

faults: list[str] = []
"""Why the server stopped unasked. vLLM would exit with 0, and no supervisor would restart it."""


def supervise(app: FastAPI, drain_seconds: int) -> None:
    inner, asked = app.router.lifespan_context, asyncio.Event()
    engine, encoders = app.state.engine_client, app.state.encoders

    def stop(seconds: int) -> None:
        app.state.server.config.timeout_graceful_shutdown = seconds
        app.state.server.should_exit = True

    def on_signal() -> None:
        app.state.server.force_exit = asked.is_set()  # a second signal is final
        asked.set()
        stop(drain_seconds)

    async def watch() -> None:
        while not (engine.errored or encoders.closed):
            await asyncio.sleep(0.1)
        if not asked.is_set():
            faults.append("the engine died" if engine.errored else "an encoder cannot start")
        encoders.close()
        stop(LAST_WORDS_SECONDS)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        watcher = asyncio.create_task(watch())
        async with inner(app):
            yield
        watcher.cancel()

    app.router.lifespan_context = lifespan
