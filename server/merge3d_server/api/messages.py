"""OpenAI's chat messages, split into the media to read and the turns for the chat template."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from merge3d.errors import InputError
from merge3d_server.api.forms import CaptureForm
from merge3d_server.api.urls import Link

ROLES = ("system", "developer", "user", "assistant", "tool")
# vLLM's parser hands on a part of this type as it is, where it would fetch an image's.
FRAME_PART = {"type": "tool_reference", "name": "frame"}
_TEXT_FIELD = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXT_FIELD |= {"refusal": "refusal", "thinking": "thinking"}
_URL_FIELD = {"image_url": "image_url", "input_image": "image_url", "video_url": "video_url"}


class Conversation:
    """Parts are rebuilt from the fields known here, so a client's `uuid` never becomes a key."""

    def __init__(self, messages: Iterable[Any], control_tokens: list[str]) -> None:
        self.media: list[Link | CaptureForm] = []
        self._turns: list[tuple[dict[str, Any], list[str | None]]] = []  # None marks a medium
        texts = []
        for message in messages:
            if message.get("role") not in ROLES:
                raise InputError(f"a message's role must be one of {', '.join(ROLES)}")
            content = message.get("content")
            if content is None:
                content = []
            parts = list(map(self._part, [content] if isinstance(content, str) else content))
            fields = {key: value for key, value in message.items() if key != "content"}
            self._turns.append((fields, parts))
            # Neighbouring parts are printed with nothing between them.
            texts.append("".join("\n" if part is None else part for part in parts))
            texts.append(json.dumps(fields, ensure_ascii=False, default=str))
        check_text("\n".join(texts), control_tokens)

    def with_frames(self, frames: Sequence[int], labelled: bool) -> list[dict[str, Any]]:
        """The turns with a `FRAME_PART` for each frame. `frames` counts them for each medium."""
        counts, number, turns = iter(frames), count(), []
        for fields, parts in self._turns:
            content = []
            for part in parts:
                if part is not None:
                    content.append({"type": "text", "text": part})
                    continue
                for _ in range(next(counts)):
                    if labelled:
                        content.append({"type": "text", "text": f"Frame-{next(number)}: "})
                    content.append(FRAME_PART)
            turns.append(fields | {"content": content})
        return turns

    def _part(self, part: Any) -> str | None:
        if isinstance(part, str):
            return part
        if not isinstance(part, Mapping):
            raise InputError("a content part must be an object")
        kind = str(part.get("type") or next((key for key in _URL_FIELD if key in part), None))
        if kind in _TEXT_FIELD:
            if not isinstance(text := part.get(_TEXT_FIELD[kind]), str):
                raise InputError(f"a {kind} part needs a string in {_TEXT_FIELD[kind]!r}")
            return text
        if kind not in _URL_FIELD:
            raise InputError(
                f"content parts of type {kind!r:.40} are not supported: "
                "send text, image_url or video_url"
            )
        url = part.get(_URL_FIELD[kind])
        url = url.get("url") if isinstance(url, Mapping) else url
        if not isinstance(url, str | CaptureForm):
            raise InputError(f"frame {len(self.media) + 1} has no URL")
        self.media.append(Link(url, kind == "video_url") if isinstance(url, str) else url)
        return None


def check_text(text: str, control_tokens: list[str]) -> None:
    for token in control_tokens:
        if token in text:
            raise InputError(f"the text contains {token}, which is a control token of this model")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text is not valid Unicode: it has a lone surrogate") from None
