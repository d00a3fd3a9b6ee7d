"""One question through /v1/ask, for the command: the OpenAI SDK takes a second to import."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx2

from merge3d_client.address import connection, no_server
from merge3d_client.upload import Upload

ATTEMPTS = 3  # at a busy server, as in the SDK


class Once:
    """Iterate for the pieces of text. Any failure is an `OSError` that says why."""

    def __init__(self, url: str, api_key: str | None, upload: Upload, **form: Any) -> None:
        self._url, self._upload, self._form = url, upload, form
        self._server = connection(url, api_key)
        self.headers = httpx2.Headers()
        self.finish_reason: str | None = None

    def __iter__(self) -> Iterator[str]:
        try:
            yield from filter(None, self._pieces())
        except (httpx2.ConnectError, httpx2.UnsupportedProtocol):
            raise no_server(self._url) from None
        except httpx2.TransportError:
            self.finish_reason = None
        if self.finish_reason in (None, "abort"):
            raise ConnectionError("the server stopped before the answer was complete")

    def _pieces(self) -> Iterator[str]:
        headers = {"Authorization": f"Bearer {self._server['api_key']}"}
        form, timeout = self._form | {"stream": True}, httpx2.Timeout(None, connect=5)
        with httpx2.Client(base_url=self._server["base_url"], headers=headers) as http:
            for left in reversed(range(ATTEMPTS)):
                with (
                    self._upload.files() as files,
                    http.stream("POST", "ask", data=form, files=files, timeout=timeout) as response,
                ):
                    if response.status_code != 503 or not left:
                        yield from self._read(response)
                        return
                time.sleep(float(response.headers.get("Retry-After", 1)))

    def _read(self, response: httpx2.Response) -> Iterator[str]:
        self.headers = response.headers
        if not response.is_success:
            response.read()
            with suppress(ValueError, KeyError):  # a proxy's page is no JSON
                raise OSError(response.json()["error"]["message"])
            raise OSError(f"the server answered {response.status_code} {response.reason_phrase}")
        for event in httpx2.EventSource(response):
            if event.data == "[DONE]":
                return
            if "error" in (chunk := json.loads(event.data)):
                raise OSError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                self.finish_reason = choice.get("finish_reason")
                yield choice["delta"].get("content") or ""
