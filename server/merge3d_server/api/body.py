"""A request's body as it arrives: unpacked, and with its base64 media kept out of the JSON."""

import json
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from fastapi import HTTPException

from merge3d_server.settings import MB

TEXT_BYTES = 8 * MB  # of JSON beside the media: millions of tokens
MARKS = 200_000  # commas and brackets in it. Each can cost a Python object
_TICKET = 32  # characters
_AHEAD = 2048  # bytes, more than `_PAYLOAD` can span
# What may be the key of a content part's URL, and its value as far as some long base64.
_PAYLOAD = re.compile(
    rb'url"\s{0,64}:\s{0,64}"(?i: ?data:(?:[^"\\]|\\.){0,256}?base64 ?,)?(?=[\w+/\\%=, -]{1024})'
)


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
                quote = data.find(b'"', at)
                payload = data[at : quote if quote >= 0 else None]
                backslashes = len(payload) - len(payload.rstrip(b"\\"))
                if backslashes % 2:  # the last one escapes what follows, and stays with it
                    payload = payload[:-1]
                at += self._file.write(payload)
                if quote < 0:
                    break
                ticket = secrets.token_hex(_TICKET // 2)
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
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def put_back_text(self) -> None:
        """Once it is all here: restore the payloads that are no content part's media."""
        if not self._spans:
            return
        try:
            media = {url[-_TICKET:] for url in _media_urls(json.loads(self.text))}
        except (ValueError, RecursionError):  # the route says what is wrong with it
            return
        text, self.text, self._marks = self.text, bytearray(), 0
        at = 0
        for ticket, span in self._spans.items():
            if ticket not in media:
                place = text.index(ticket.encode(), at)
                self._keep(bytes(text[at:place]))
                for piece in self._read(*span):
                    self._keep(piece)
                at = place + _TICKET
        self._keep(bytes(text[at:]))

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


def _media_urls(request: Any) -> Iterator[str]:
    """Those of the content parts of a chat, or of a response's input and its tools' results."""
    for message in _children(request, "messages", "input"):
        for part in _children(message, "content", "output"):
            for link in _children(part, "image_url", "video_url"):
                url = link.get("url") if isinstance(link, dict) else link
                if isinstance(url, str):
                    yield url


def _children(value: Any, *keys: str) -> Iterator[Any]:
    """What an object has under these keys. A list gives its items."""
    for key in keys if isinstance(value, dict) else ():
        child = value.get(key)
        yield from child if isinstance(child, list) else [child]
