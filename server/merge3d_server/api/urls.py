"""The bytes behind a media URL. Nothing is fetched unless the operator has allowed its source."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import pybase64

from merge3d.errors import InputError

FETCH_SECONDS = 30
_CHUNK = 2**20


class Urls:
    """vLLM's own fetcher reads an empty allow-list as "any host", and follows redirects."""

    def __init__(self, hosts: list[str], folder: str) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._folder = Path(folder).resolve() if folder else None

    def chunks(self, url: str) -> Iterator[bytes]:
        match url[:6].lower().partition(":")[0]:
            case "data":
                return _data(url)
            case "http" | "https":
                return self._remote(url)
            case "file":
                return self._local(url)
        raise InputError("its URL must start with data:, scene:, http:, https: or file:")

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
        path = Path(unquote(urlsplit(url).path)).resolve()
        if not (self._folder and path.is_relative_to(self._folder)):
            raise InputError("file: URLs are allowed only under --allowed-local-media-path")
        if not path.is_file():
            raise InputError("there is no such file")
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK), b"")


def _data(url: str) -> Iterator[bytes]:
    header, _, payload = url.partition(",")
    if not header.endswith(";base64"):
        raise InputError("a data: URL must look like data:image/jpeg;base64,...")
    try:
        # The `base64` command breaks its output into lines.
        yield pybase64.b64decode(payload, validate=True, ignorechars=b" \r\n")
    except ValueError as error:
        raise InputError(f"its base64 is invalid: {error}") from None
