"""Whether there is room for a request, decided as its body arrives."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from merge3d_server import allocator
from merge3d_server.api.access import route_path
from merge3d_server.api.body import Inflater, JsonBody
from merge3d_server.api.errors import error_response, explain
from merge3d_server.settings import MB, Settings

# GETs that take a place, as every POST and PUT does
ENCODING_PATHS = re.compile(
    r"/v1/scenes/[^/]+/(merge|merge\.png|search|objects|distance|export|points)"
)
FORM_PATHS = re.compile(r"/v1/(ask|scenes|scenes/[^/]+/(frames|cameras))/?")
BUSY = "the server is at its limit of {}; try again shortly"
LONG_TEXT_BYTES = MB // 16  # parsing and tokenising so much JSON leaves megabytes of freed memory
SLOWEST_UPLOAD = 1024  # bytes a second


class Admission:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._requests = 0  # admitted: running or waiting
        self._bytes = 0  # bodies received so far, of all open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = route_path(scope)
        if scope["method"] not in ("POST", "PUT") and not ENCODING_PATHS.fullmatch(path):
            return await self._app(scope, receive, send)
        multipart = "multipart/" in Headers(scope=scope).get("content-type", "").lower()
        try:
            with scope["app"].state.services.activity.request():
                await self._admit(
                    scope, receive, send, multipart and bool(FORM_PATHS.fullmatch(path))
                )
        except (HTTPException, OSError) as error:
            await explain(error)(scope, receive, send)
        except ClientDisconnect:
            await error_response(400, "the client hung up")(scope, receive, send)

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
        received, admitted, long_text = 0, False, False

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
                        long_text = len(body.text) > LONG_TEXT_BYTES
                    body.put_back_text()
                    body.text = body.text or bytearray(b" ")
                    headers["Content-Type"] = "application/json"  # whatever `curl -d` says
                    scope.setdefault("state", {})["payloads"] = body.payload
                    await self._app(scope, lightened, send)
        finally:
            self._requests -= admitted
            self._bytes -= received
            if long_text:
                asyncio.get_running_loop().call_later(1, allocator.release_freed_memory)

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
