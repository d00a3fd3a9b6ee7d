"""A streamed answer."""

import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from typing import Any

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionChunk

from merge3d_client.frames import Keyframe

CUT_OFF = "the server stopped before the answer was complete"
_BOX = re.compile(r'\{[^{}]*"(?:bbox_2d|bbox_3d|point_2d)"[^{}]*\}')


class _Answer:
    def __init__(self, headers: Mapping[str, str], stream: Any, keyframes: list[Keyframe]) -> None:
        self.keyframes = keyframes  # the model's Frame-0, Frame-1, and so on
        overview = len(keyframes) - int(headers.get("X-Focus-Frames", 0))
        self.focus = keyframes[overview:]  # those of them that the turns brought
        self.frames = int(headers["X-Frames-Sent"])  # in the whole scene
        self.visual_tokens = int(headers["X-Visual-Tokens-Before"])
        self.kept_tokens = int(headers["X-Visual-Tokens-After"])
        self.text = ""  # what has arrived so far
        self.reasoning = ""  # what a thinking model thought first, under --reasoning-parser
        self.finish_reason: str | None = None
        self.usage: CompletionUsage | None = None  # arrives last
        self.measurements: list[dict[str, Any]] = []  # arrive with the first piece
        self._stream = stream

    @property
    def boxes(self) -> list[dict[str, Any]]:
        """Each JSON object in the text that has a box or a point, fenced or not."""
        found = []
        for source in _BOX.findall(self.text.rpartition("</think>")[2]):
            with suppress(ValueError):
                found.append(json.loads(source))
        return found

    def _take(self, chunk: ChatCompletionChunk) -> str:
        self.usage = chunk.usage or self.usage
        self.measurements = getattr(chunk, "measurements", self.measurements)
        if not chunk.choices:
            return ""
        self.finish_reason = chunk.choices[0].finish_reason
        self.reasoning += getattr(chunk.choices[0].delta, "reasoning", None) or ""
        piece = chunk.choices[0].delta.content or ""
        self.text += piece
        return piece

    def _check_finished(self) -> None:
        if self.finish_reason in (None, "abort"):
            raise ConnectionError(CUT_OFF)


class Answer(_Answer):
    """Iterate for the pieces of text. Leaving the loop early cancels the request."""

    def __iter__(self) -> Iterator[str]:
        with self._stream:
            yield from filter(None, map(self._take, self._stream))
        self._check_finished()

    def read(self) -> str:
        """Wait for the whole text."""
        for _ in self:
            pass
        return self.text


class AsyncAnswer(_Answer):
    async def __aiter__(self) -> AsyncIterator[str]:
        async with self._stream:
            async for chunk in self._stream:
                if piece := self._take(chunk):
                    yield piece
        self._check_finished()

    async def read(self) -> str:
        async for _ in self:
            pass
        return self.text
