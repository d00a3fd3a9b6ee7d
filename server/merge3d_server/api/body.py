"""A request's body as it arrives: unpacked, and with its base64 media kept out of the JSON."""

import re
import secrets
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from tempfile import SpooledTemporaryFile

from fastapi import HTTPException

from merge3d_server.settings import MB

TEXT_BYTES = 8 * MB  # of JSON beside the media: millions of tokens
MARKS = 200_000  # commas and brackets in it. Each can cost a Python object
_AHEAD = 2048  # bytes, more than `_PAYLOAD` can span
# The key of a content part's URL, and its value as far as the start of some long base64.
_PAYLOAD = re.compile(
    rb'url"\s{0,64}:\s{0,64}"(?i: ?data:(?:[^"\\]|\\.){0,256}?base64 ?,)?(?=[\w+/\\%=, -]{1024})'
)

current_body: ContextVar["JsonBody | None"] = ContextVar("current_body", default=None)


class Inflater:
    """Gzip or deflate, in pieces of a bounded size."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # either header

    def pieces(self, packed: bytes, last: bool) -> Iterator[bytes]:
        while True:
            if self._stream.eof and packed:  # gzip files can be joined
                self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = self._stream.decompress(packed, MB)
            except zlib.error as error:
                raise HTTPException(400, f"the gzip body is damaged: {error}") from None
            packed = self._stream.unused_data or self._stream.unconsumed_tail
            yield piece
            if not packed and (len(piece) < MB or self._stream.eof):
                break
        if last and not self._stream.eof:
            raise HTTPException(400, "the gzip body is truncated")


class JsonBody:
    """Parsing a gigabyte of JSON would stop every other request, and take it several times over.

    So each long base64 payload goes to a file, and the JSON gets a ticket in its place.
    """

    def __init__(self) -> None:
        self.text = bytearray()
        self._file = SpooledTemporaryFile(16 * MB)  # noqa: SIM115
        self._spans: dict[str, tuple[int, int]] = {}
        self._pending, self._marks = b"", 0
        self._start: int | None = None  # of the payload that is arriving

    def feed(self, piece: bytes, last: bool) -> None:
        data, at = self._pending + piece, 0
        while at < len(data):
            if self._start is not None:
                end = data.find(b'"', at)
                at += self._file.write(data[at : end if end >= 0 else None])
                if end >= 0:
                    ticket = secrets.token_hex(16)
                    self._spans[ticket], self._start = (self._start, self._file.tell()), None
                    self._keep(ticket.encode())
            elif found := _PAYLOAD.search(data, at):
                self._keep(data[at : found.end()])
                at, self._start = found.end(), self._file.tell()
            else:
                end = len(data) if last else max(at, len(data) - _AHEAD)
                self._keep(data[at:end])
                at = end
                break
        self._pending = data[at:]

    def payload(self, ticket: str) -> Iterator[bytes] | None:
        """The bytes that stood in a ticket's place, with JSON's escapes still in them."""
        return self._read(*self._spans[ticket]) if ticket in self._spans else None

    def close(self) -> None:
        self._file.close()

    def _read(self, start: int, stop: int) -> Iterator[bytes]:
        self._file.seek(start)
        for at in range(start, stop, MB):
            yield self._file.read(min(MB, stop - at))

    def _keep(self, text: bytes) -> None:
        self.text += text
        self._marks += sum(map(text.count, b",[{"))
        if len(self.text) > TEXT_BYTES or self._marks > MARKS:
            raise HTTPException(
                413,
                "the request is too long for the model's context: beside base64 media, the limit "
                f"is {TEXT_BYTES // MB} MB of text and {MARKS:,} messages, fields or values",
            )
