"""Each request is written once, as a coroutine. On the blocking SDK it never has to wait."""

import threading
from collections.abc import Callable, Coroutine
from functools import wraps
from inspect import isawaitable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def ready(result: Any) -> Any:
    return await result if isawaitable(result) else result


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @wraps(method)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        try:
            method(*args, **keywords).send(None)
        except StopIteration as done:
            return done.value
        raise RuntimeError("a blocking client cannot wait")

    return call


class ThreadLock:
    """`asyncio.Lock` for the blocking client, whose callers may be threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
