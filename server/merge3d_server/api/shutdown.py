"""How the server stops.

On a signal vLLM stops its engine first, which fails requests whose frames are still being encoded.
Here uvicorn goes first: it stops listening, and waits for every open request.
"""

import asyncio
import multiprocessing
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil
from fastapi import FastAPI

from merge3d_server.watchdog import TICK_SECONDS, Watchdog, with_descendants

LAST_WORDS_SECONDS = 5  # for open requests to get their errors, once nothing can serve them

faults: list[str] = []
"""Why the server stopped unasked. vLLM would exit with 0, and no supervisor would restart it."""


def supervise(app: FastAPI, drain_seconds: int, hang_seconds: int) -> None:
    inner, asked = app.router.lifespan_context, asyncio.Event()
    engine, encoders = app.state.engine_client, app.state.services.encoders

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
        if not (asked.is_set() or faults):
            faults.append("the engine died" if engine.errored else "an encoder cannot start")
        encoders.close()
        stop(LAST_WORDS_SECONDS)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        watchers = [*map(asyncio.create_task, (watch(), _end_if_hung(engine, hang_seconds)))]
        async with inner(app):
            yield
        for watcher in watchers:
            watcher.cancel()

    app.router.lifespan_context = lifespan


async def _end_if_hung(engine: Any, hang_seconds: int) -> None:
    """The engine answers a question between two steps. Killed, it fails its requests at once."""
    watchdog = Watchdog(hang_seconds)
    question = asyncio.create_task(engine.is_sleeping())
    while True:
        await asyncio.sleep(TICK_SECONDS)
        if question.done():
            if question.exception():  # it has died, which is noticed elsewhere
                return
            watchdog.feed()
            question = asyncio.create_task(engine.is_sleeping())
        elif watchdog.hung(processes := _engine_processes()):
            break
    faults.append("the engine hung")
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _engine_processes() -> list[psutil.Process]:
    """vLLM starts its own through `multiprocessing`, and the encoders are started otherwise."""
    processes = []
    for child in multiprocessing.active_children():
        processes += with_descendants(child.pid)
    return processes
