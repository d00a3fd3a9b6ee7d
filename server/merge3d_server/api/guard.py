"""The checks that a request passes before any route sees it: key, origin, size and room."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from pathlib import Path

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from merge3d_server.api.body import Inflater, JsonBody, current_body
from merge3d_server.api.errors import error_response
from merge3d_server.settings import MB, Settings

PLAYGROUND = Path(__file__).with_name("playground")
OPEN_PATHS = {
    *("/health", "/", *(f"/{file.name}" for file in PLAYGROUND.iterdir())),
    *("/docs", "/openapi.json", "/static/swagger-ui-bundle.js", "/static/swagger-ui.css"),
}
FORM_PATHS = re.compile(r"/v1/(ask|scenes|scenes/[^/]+/frames)/?")
BUSY = "the server is at its limit of {}; try again shortly"
SLOWEST_UPLOAD = 1024  # bytes a second


class Guard:
    def __init__(self, app: ASGIApp, keys: list[str], origins: list[str], settings: Settings):
        self._app, self._settings, self._origins = app, settings, origins
        self._keys = [key.encode() for key in keys]
        self._requests = 0  # admitted: running or waiting
        self._bytes = 0  # bodies received so far, of all open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_hints(message: Message) -> None:
            if message.get("status") in (429, 503):
                MutableHeaders(scope=message)["Retry-After"] = "1"
            elif message.get("status") in (409, 507):
                MutableHeaders(scope=message)["X-Should-Retry"] = "false"  # OpenAI's SDKs would
            elif message.get("status") == 408:
                MutableHeaders(scope=message)["Connection"] = "close"
            await send(message)

        if "/v1/scenes/" in scope["path"]:  # routed while quoted, since a name may hold a slash
            scope["path"] = scope["raw_path"].decode(errors="replace")
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        try:
            if path not in OPEN_PATHS:
                self._check_sender(headers)
            if scope["method"] == "POST" or path.endswith(("/merge", "/merge.png")):
                form = "multipart/" in headers.get("content-type", "").lower()
                form &= FORM_PATHS.fullmatch(path) is not None
                await self._admit(scope, receive, send_with_hints, form)
            else:
                await self._app(scope, receive, send_with_hints)
        except HTTPException as error:
            await error_response(error.status_code, error.detail)(scope, receive, send_with_hints)
        except ClientDisconnect:
            await error_response(400, "the client hung up")(scope, receive, send)

    def _check_sender(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if self._keys and not (scheme.lower() == "bearer" and any(matches)):
            raise HTTPException(401, "missing or wrong API key")
        # A browser sends forms and fetches pictures for any page, without asking the server first.
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:
            foreign = site == "cross-site" and headers.get("sec-fetch-dest") != "document"
        else:
            foreign = site != "same-origin" and origin.partition("://")[2] != headers.get("host")
        if foreign and not {"*", origin} & set(self._origins):
            raise HTTPException(403, "the request is from a page that --allowed-origins leaves out")

    def _check_room(self, body_bytes: int) -> None:
        limit = self._settings.max_body_mb
        if body_bytes > limit * MB:
            raise HTTPException(413, f"the request body is too large; the limit is {limit} MB")
        if self._requests >= self._settings.max_requests:
            raise HTTPException(503, BUSY.format(f"{self._settings.max_requests} requests"))
        if self._bytes > 2 * limit * MB:
            raise HTTPException(503, BUSY.format(f"{2 * limit} MB of request bodies"))

    async def _admit(self, scope: Scope, receive: Receive, send: Send, form: bool) -> None:
        """A request takes a place once its body is in, so a slow upload holds none."""
        headers = MutableHeaders(scope=scope)
        self._check_room(int(headers.get("content-length", 0)))
        received, admitted = 0, False

        async def counted() -> Message:
            nonlocal received, admitted
            if admitted:
                return await receive()
            piece = await anext(pieces, None)
            received += len(piece or b"")
            self._bytes += len(piece or b"")
            self._check_room(received)
            admitted = piece is None
            self._requests += admitted
            return {"type": "http.request", "body": piece or b"", "more_body": not admitted}

        async def lightened() -> Message:
            text, body.text = bytes(body.text), bytearray()
            return {"type": "http.request", "body": text} if text else await receive()

        try:
            async with aclosing(self._pieces(headers, receive)) as pieces:
                if form:
                    return await self._app(scope, counted, send)
                with closing(JsonBody()) as body:
                    while not admitted:
                        body.feed((await counted())["body"], admitted)
                    body.text = body.text or bytearray(b" ")
                    headers["Content-Type"] = "application/json"  # whatever `curl -d` says
                    current_body.set(body)
                    await self._app(scope, lightened, send)
        finally:
            self._requests -= admitted
            self._bytes -= received

    async def _pieces(self, headers: Headers, receive: Receive) -> AsyncGenerator[bytes, None]:
        coding = headers.get("content-encoding", "identity").lower()
        if coding not in ("identity", "gzip", "x-gzip", "deflate"):
            raise HTTPException(415, f"Content-Encoding must be gzip or deflate, not {coding:.20}")
        inflater = None if coding == "identity" else Inflater()
        clock, patience = asyncio.get_running_loop().time, self._settings.stall_seconds
        left, more = patience, True
        while more:
            start = clock()
            try:
                async with asyncio.timeout(left):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"the upload stalled for {patience:g} seconds") from None
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk, more = message["body"], message.get("more_body", False)
            left = min(patience, left - (clock() - start) + len(chunk) / SLOWEST_UPLOAD)
            for piece in inflater.pieces(chunk, not more) if inflater else [chunk]:
                yield piece
                await asyncio.sleep(0)  # other requests get their turn
