"""Multipart bodies of thousands of files, which share one temporary file."""

import io
import threading
from collections.abc import Callable
from contextlib import aclosing, suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from fastapi import HTTPException, Request
from fastapi.routing import APIRoute
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from merge3d_server.settings import MB

TEXT_BYTES = 8 * MB  # of a field
MEMORY_BYTES = 16 * MB  # of a body, beyond which it goes to the disk
FILES_A_FRAME = 8  # an app's folder also has cameras, confidence maps and frames with no picture


class FormRoute(APIRoute):
    """Starlette takes 1,000 files, and would keep each in memory or in an open file of its own."""

    def get_route_handler(self) -> Callable[..., Any]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Any:
            return await handler(_LongRequest(request.scope, request.receive))

        return handle


class _LongRequest(Request):
    async def _get_form(self, **limits: Any) -> FormData:
        if self._form is None and "multipart/" in self.headers.get("content-type", "").lower():
            most = FILES_A_FRAME * self.app.state.services.settings.most_frames
            try:
                async with aclosing(self.stream()) as stream:
                    self._form = await _Parser(self.headers, stream, most).parse()
            except MultiPartException as error:
                raise HTTPException(400, error.message) from None
        return await super()._get_form(**limits)


class _Parser(MultiPartParser):
    def __init__(self, headers: Any, stream: Any, most: int) -> None:
        super().__init__(headers, stream, max_files=most, max_fields=most, max_part_size=TEXT_BYTES)
        self._body = _Body()

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if upload := self._current_part.file:
            self._files_to_close_on_error.pop().close()
            upload.file = _Part(self._body)  # type: ignore[assignment]


class _Body:
    """It lasts as long as any of its parts is used."""

    def __init__(self) -> None:
        self.file = SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        self.lock = threading.Lock()

    def __del__(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self.file.close()


class _Part(io.RawIOBase):
    """Parts are written one after the other, and then read in any order."""

    def __init__(self, body: _Body) -> None:
        self._body, self._start, self._size, self._at = body, 0, 0, 0

    @property
    def _rolled(self) -> bool:
        """Starlette uses a thread for a file that is on the disk."""
        return self._body.file._rolled  # type: ignore[attr-defined]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        with self._body.lock:
            end = self._body.file.seek(0, io.SEEK_END)
            self._start = end - self._size
            self._size += self._body.file.write(content)
            self._body.file.flush()
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._at)
        with self._body.lock:
            self._body.file.seek(self._start + self._at)
            content = self._body.file.read(left if size is None or size < 0 else min(size, left))
        self._at += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def reopened(file: Any) -> Any:
    """An uploaded file from its start, for a reader that closes what it has read."""
    part = _Part(file._body)
    part._start, part._size = file._start, file._size
    return part
