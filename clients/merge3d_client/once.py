"""One question, for the command: the OpenAI SDK takes a second to import."""

import json
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import httpx2

from merge3d.errors import InputError
from merge3d_client.address import connection, no_server
from merge3d_client.frames import Keyframe, listing, session, shown
from merge3d_client.upload import Upload

ATTEMPTS = 3  # at a busy server, as in the SDK


class Once:
    """Iterate for the pieces of text. Any failure is an `OSError` that says why."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        scene: Upload | str,
        question: str,
        options: dict[str, Any],
        **sampling: Any,
    ) -> None:
        """`scene` is sent with the question, or is a stored one's name or id."""
        self._url, self._server, self._scene = url, connection(url, api_key), scene
        self._question, self._options, self._sampling = question, options, sampling
        self.text, self.keyframes = "", list[Keyframe]()
        self.frames = self.visual_tokens = self.kept_tokens = 0
        self.finish_reason: str | None = None

    def __iter__(self) -> Iterator[str]:
        headers = {"Authorization": f"Bearer {self._server['api_key']}"}
        headers |= session(self._scene if isinstance(self._scene, str) else None)
        settings = {
            "base_url": self._server["base_url"],
            "timeout": httpx2.Timeout(None, connect=5),
        }
        try:
            with httpx2.Client(headers=headers, **settings) as http:
                for piece in filter(None, self._pieces(http)):
                    self.text += piece
                    yield piece
        except (httpx2.ConnectError, httpx2.UnsupportedProtocol):
            raise no_server(self._url) from None
        except httpx2.TransportError:
            self.finish_reason = None
        if self.finish_reason in (None, "abort"):
            raise ConnectionError("the server stopped before the answer was complete")

    def _pieces(self, http: httpx2.Client) -> Iterator[str]:
        scene, fields = self._scene, self._sampling | {"stream": True}
        if isinstance(scene, Upload):
            scene.check(limits := _checked(http.get("limits")).json())
            if self._options.get("keyframes", 0) > limits["max_frames"]:
                raise InputError(f"keyframes must be 1 to {limits['max_frames']}")
            path, body = "ask", {"data": fields | self._options | {"question": self._question}}
        else:
            frames = {"type": "image_url", "image_url": {"url": f"scene:{scene}"}}
            turn = {"role": "user", "content": [frames, {"type": "text", "text": self._question}]}
            path, body = "chat/completions", {"json": fields | {"messages": [turn]}}
            body["json"]["merge3d"] = self._options
        for left in reversed(range(ATTEMPTS)):
            with (
                scene.files() if isinstance(scene, Upload) else nullcontext() as files,
                http.stream("POST", path, files=files, **body) as response,  # type: ignore[arg-type]
            ):
                if response.status_code != 503 or not left:
                    yield from self._read(_checked(response))
                    break
            time.sleep(float(response.headers.get("Retry-After", 1)))
        self._note(response.headers, http)

    def _read(self, response: httpx2.Response) -> Iterator[str]:
        for event in httpx2.EventSource(response):
            if event.data == "[DONE]":
                return
            if "error" in (chunk := json.loads(event.data)):
                raise OSError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                self.finish_reason = choice.get("finish_reason")
                yield choice["delta"].get("content") or ""

    def _note(self, headers: httpx2.Headers, http: httpx2.Client) -> None:
        self.frames, self.visual_tokens, self.kept_tokens = (
            int(headers[f"X-{name}"])
            for name in ("Frames-Sent", "Visual-Tokens-Before", "Visual-Tokens-After")
        )
        if isinstance(self._scene, Upload):
            names: Any = self._scene.names
            if len(names) != self.frames:  # there was a video
                names = [names[0] if len(names) == 1 else "one of the files"] * self.frames
        else:
            listed = _checked(http.get(listing(self._scene, shown(headers)))).json()["data"]
            names = {frame["index"]: frame["source"] for frame in listed}
        times = headers.get("X-Frame-Times", "," * self.frames).split(",")
        for index, seconds in zip(shown(headers), times, strict=False):
            self.keyframes.append(
                Keyframe(index, names[index], float(seconds) if seconds else None)
            )


def _checked(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    response.read()
    with suppress(ValueError, KeyError):  # a proxy's page is no JSON
        raise OSError(response.json()["error"]["message"])
    raise OSError(f"the server answered {response.status_code} {response.reason_phrase}")
