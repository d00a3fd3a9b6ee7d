"""The bytes behind a media URL. Nothing is fetched unless the operator has allowed its source."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpx
import pybase64

from merge3d.errors import InputError

FETCH_SECONDS = 30
_CHUNK = 2**20
_BASE64 = re.compile(r"data:.{0,256}?;\s*base64\s*,|(?=[\w+/-]{32}[^:.]*$)", re.IGNORECASE)
_STANDARD = bytes.maketrans(b"-_", b"+/")


Payloads = Callable[[str], Iterator[bytes] | None]
"""Gives the base64 that was taken out of a URL, for the ticket that stands in its place."""


class MediaUrl(NamedTuple):
    url: str
    moving: bool = False  # it came as a `video_url`


class Urls:
    """vLLM's own fetcher reads an empty allow-list as "any host", and follows redirects."""

    def __init__(self, hosts: list[str], folder: str) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._folder = Path(folder).resolve() if folder else None

    def chunks(self, url: str, payloads: Payloads | None = None) -> Iterator[tuple[int, bytes]]:
        """Each with the number of its file, since vLLM's `data:video/jpeg` lists several."""
        if header := _BASE64.match(url := url.strip()):
            payload = url[header.end() :]
            lifted = payloads(payload) if payloads else None
            return _base64(lifted or [json.dumps(payload)[1:-1].encode()])
        match url[:6].lower().partition(":")[0]:
            case "data":
                chunks: Iterable[bytes] = [unquote_to_bytes(url.partition(",")[2])]
            case "http" | "https":
                chunks = self._remote(url)
            case "file":
                chunks = self._local(url)
            case _:
                raise InputError("its URL must start with data:, scene:, http:, https: or file:")
        return ((0, chunk) for chunk in chain([b""], chunks))

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(timeout=FETCH_SECONDS, follow_redirects=False)

    def _remote(self, url: str) -> Iterator[bytes]:
        try:
            if (target := httpx.URL(url)).host not in self._hosts:
                raise InputError(
                    f"the host {target.host!r:.80} is not allowed. Send a data: URL, "
                    "or start the server with --allowed-media-domains"
                )
            with self._client.stream("GET", target) as response:
                if response.status_code != 200:
                    note = "; redirects are not followed" if response.is_redirect else ""
                    raise InputError(f"its host answered {response.status_code}{note}")
                yield from response.iter_bytes()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(f"its URL could not be fetched: {error}") from None

    def _local(self, url: str) -> Iterator[bytes]:
        try:
            path = Path(unquote(urlsplit(url).path)).resolve()
            if not (self._folder and path.is_relative_to(self._folder)):
                raise InputError("file: URLs are allowed only under --allowed-local-media-path")
            if not path.is_file():
                raise InputError("there is no such file")
            with path.open("rb") as file:
                yield from iter(partial(file.read, _CHUNK), b"")
        except OSError as error:
            raise InputError(f"its file cannot be read: {error.strerror}") from None


def _base64(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """In either alphabet, with or without padding and line breaks."""
    number, rest = 0, b""
    try:
        for text in _unescaped(chunks):
            if any(mark in text for mark in b"-_ \t\r\n"):  # looking is faster than translating
                text = text.translate(_STANDARD, b" \t\r\n")
            rest += text
            *ended, rest = rest.split(b",") if b"," in rest else [rest]
            for part in ended:
                yield number, _decode(part)
                number += 1
            whole = max(0, len(rest.rstrip(b"=")) - 1) // 4 * 4
            yield number, _decode(rest[:whole])
            rest = rest[whole:][:8]
        yield number, _decode(rest)
    except ValueError as error:
        raise InputError(f"its base64 is invalid: {error}") from None


def _decode(text: bytes) -> bytes:
    text = text.rstrip(b"=")
    return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)


def _unescaped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Some writers escape `/`, `+` and `=`, for JSON or for a URL."""
    held = b""
    for chunk in chain(chunks, [b""]):
        text = held + chunk
        last = max(text.rfind(b"\\", -6), text.rfind(b"%", -6)) if chunk else -1
        text, held = (text[:last], text[last:]) if last >= 0 else (text, b"")
        text = json.loads(b'"%b"' % text, strict=False).encode() if b"\\" in text else text
        yield unquote_to_bytes(text) if b"%" in text else text
