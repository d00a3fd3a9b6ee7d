"""OpenAI's chat messages, split into the media to read and the turns for the chat template."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from merge3d.errors import InputError
from merge3d.prompt import Marker
from merge3d_server.prompting.urls import MediaUrl

ROLES = ("system", "developer", "user", "assistant", "tool")
# vLLM's parser hands on a part of this type as it is, where it would fetch an image's.
FRAME_PART = {"type": "tool_reference", "name": "frame"}
VIDEO_PART = {"type": "tool_reference", "name": "video"}
_TEXT_FIELD = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXT_FIELD |= {"refusal": "refusal", "thinking": "thinking"}
_URL_FIELD = {"image_url": "image_url", "input_image": "image_url", "video_url": "video_url"}


class Turn(NamedTuple):
    fields: dict[str, Any]  # the message's own, but for its content
    parts: list[str | None]  # None stands for the next medium

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part)


def read_messages(messages: Iterable[Any]) -> tuple[list[Turn], list[MediaUrl]]:
    """Parts are rebuilt from the fields known here, so a client's `uuid` never becomes a key."""
    turns: list[Turn] = []
    media: list[MediaUrl] = []
    for message in messages:
        if message.get("role") not in ROLES:
            raise InputError(f"a message's role must be one of {', '.join(ROLES)}")
        content = message.get("content")
        turn = Turn({key: value for key, value in message.items() if key != "content"}, [])
        for given in [content] if isinstance(content, str) else content or ():
            part = _read_part(given, len(media))
            if isinstance(part, MediaUrl):
                media.append(part)
            turn.parts.append(part if isinstance(part, str) else None)
        turns.append(turn)
    return turns, media


def asking_turns(turns: list[Turn]) -> list[int]:
    """The places of the user's turns from the first medium on, or else that of the last one."""
    first = next(place for place, turn in enumerate(turns) if None in turn.parts)
    places = [place for place, turn in enumerate(turns) if turn.fields["role"] == "user"]
    return [place for place in places if place >= first] or places[-1:]


def write_messages(
    turns: list[Turn],
    by_medium: Sequence[int],
    by_turn: Mapping[int, int],
    markers: Sequence[Marker],
) -> tuple[list[Any], list[int]]:
    """The turns with a part for each marker, and those markers' numbers in their order.

    The media's markers are numbered first. A turn's own follow its last medium, or else open it.
    """
    media, overview, further = iter(by_medium), count(), count(sum(by_medium))
    messages, order = [], []
    for place, (fields, parts) in enumerate(turns):
        items: list[str | int] = []  # texts, and markers' numbers
        after_media = 0
        for part in parts:
            if part is None:
                items += islice(overview, next(media))
                after_media = len(items)
            else:
                items.append(part)
        items[after_media:after_media] = islice(further, by_turn.get(place, 0))
        content = []
        for item in items:
            text = item if isinstance(item, str) else markers[item].label
            if isinstance(item, str) or text:
                content.append({"type": "text", "text": text})
            if isinstance(item, int):
                content.append(VIDEO_PART if markers[item].clip else FRAME_PART)
                order.append(item)
        messages.append(fields | {"content": content})
    return messages, order


def _read_part(part: Any, media_before: int) -> str | MediaUrl:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise InputError("a content part must be an object")
    kind = str(part.get("type") or next((key for key in _URL_FIELD if key in part), None))
    if kind in _TEXT_FIELD:
        text = part.get(_TEXT_FIELD[kind])
        if not isinstance(text, str):
            raise InputError(f"a {kind} part needs a string in {_TEXT_FIELD[kind]!r}")
        return text
    if kind not in _URL_FIELD:
        raise InputError(
            f"content parts of type {kind!r:.40} are not supported: "
            "send text, image_url or video_url"
        )
    url = part.get(_URL_FIELD[kind])
    url = url.get("url") if isinstance(url, Mapping) else url
    if not isinstance(url, str):
        raise InputError(f"frame {media_before + 1} has no URL")
    return MediaUrl(url, moving=kind == "video_url")


def check_turns(turns: list[Turn], control_tokens: list[str]) -> None:
    texts = []
    for fields, parts in turns:
        # Neighbouring parts are printed with nothing between them.
        texts.append("".join("\n" if part is None else part for part in parts))
        texts.append(json.dumps(fields, ensure_ascii=False, default=str))
    check_text("\n".join(texts), control_tokens)


def check_text(text: str, control_tokens: list[str]) -> None:
    for token in control_tokens:
        if token in text:
            raise InputError(f"the text contains {token}, which is a control token of this model")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text is not valid Unicode: it has a lone surrogate") from None
