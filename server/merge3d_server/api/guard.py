"""The checks that a request passes before any route sees it: key, size and room in the queue."""

import secrets

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from merge3d_server.api.errors import error_response
from merge3d_server.settings import MB, Settings

OPEN_PATHS = {"/health", "/", "/playground.js", "/playground.css", "/drawing.js"}
BUSY = "the server is at its limit of {}; try again shortly"


class Guard:
    def __init__(self, app: ASGIApp, keys: list[str], settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._keys = [key.encode() for key in keys]
        self._requests = 0  # admitted: running or waiting
        self._bytes = 0  # bodies received so far, of all open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_retry_hint(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] in (429, 503):
                MutableHeaders(scope=message)["Retry-After"] = "1"
            await send(message)

        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        if path not in OPEN_PATHS and not self._authorised(headers):
            response = error_response(401, "missing or wrong API key")
            await response(scope, receive, send)
        elif scope["method"] == "POST" or path.endswith(("/merge", "/merge.png")):
            await self._admit(scope, receive, send_with_retry_hint)
        else:
            await self._app(scope, receive, send_with_retry_hint)

    def _authorised(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))

    def _refusal(self, body_bytes: int) -> tuple[int, str] | None:
        limit = self._settings.max_body_mb
        if body_bytes > limit * MB:
            return 413, f"the request body is too large; the limit is {limit} MB"
        if self._requests >= self._settings.max_requests:
            return 503, BUSY.format(f"{self._settings.max_requests} requests")
        if self._bytes > 2 * limit * MB:
            return 503, BUSY.format(f"{2 * limit} MB of request bodies")
        return None

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request takes a place once its body is in, so a stalled upload holds none."""
        if refusal := self._refusal(int(Headers(scope=scope).get("content-length", 0))):
            return await error_response(*refusal)(scope, receive, send)
        received, admitted = 0, scope["method"] != "POST"
        self._requests += admitted

        async def counting_receive() -> Message:
            nonlocal received, admitted
            message = await receive()
            if message["type"] == "http.request" and not admitted:
                received += len(message["body"])
                self._bytes += len(message["body"])
                if refusal := self._refusal(received):
                    raise HTTPException(*refusal)
                admitted = not message.get("more_body")
                self._requests += admitted
            return message

        try:
            await self._app(scope, counting_receive, send)
        finally:
            self._requests -= admitted
            self._bytes -= received
