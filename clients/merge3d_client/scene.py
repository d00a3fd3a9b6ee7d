"""A scene on a server. One with no name is uploaded again whenever the server has lost it."""

import asyncio
import json
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

import openai

from merge3d.errors import NameTakenError
from merge3d.options import Options
from merge3d_client.answer import Answer, AsyncAnswer
from merge3d_client.frames import Keyframe, listing, route, session, shown
from merge3d_client.upload import Progress, Upload
from merge3d_client.waiting import ThreadLock, blocking, ready

_COORDINATE: dict[str, Any] = {"type": "integer", "minimum": 0, "maximum": 9999}


class Hit(NamedTuple):
    """A frame that a search found."""

    index: int  # type: ignore[assignment]
    source: str
    time: float | None
    score: float


class Added(NamedTuple):
    """Of the frames given to `append`."""

    new: int
    known: int  # with `only_new`, those that the scene had already


class Place(NamedTuple):
    """In world metres."""

    point: list[float]
    bbox_3d: list[float] | None = None
    surface: list[float] | None = None  # for a 3D box: what was measured in its direction


class _Scene:
    def __init__(self, api: Any, upload: Upload | None, name: str | None = None) -> None:
        """With no `upload`, the server has the scene, and `name` may also be its id."""
        self.id: str | None = None if upload else name
        self.name = name if upload else None
        self.frames = self.visual_tokens = 0  # known after the upload
        self._api, self._uploads = api, [upload] if upload else []
        self._known: dict[int, Keyframe] = {}
        self._headers = session(name)
        self._changing = ThreadLock() if isinstance(api, openai.OpenAI) else asyncio.Lock()
        self.revision: str | None = None  # known once it has been opened

    async def _upload(self, lost_id: str | None = None) -> None:
        """Other methods do this when they need to. Of several at once, the first one uploads."""
        async with self._changing:
            if self.id == lost_id:
                await self._send_all()

    async def _append(
        self,
        frames: Any,
        progress: Progress | None = None,
        depths: Any = None,
        cameras: Any = None,
        times: Any = None,
        only_new: bool = False,
    ) -> Added:
        """Add frames at the end. The first arguments are those of `Client.scene`.

        With `only_new`, frames that the scene has already are left out.
        """
        upload = Upload(frames, progress, depths, cameras, times, only_new)
        async with self._changing:

            def send() -> Any:
                return self._send(upload, self.id, self.frames)

            reply = await self._stored(send, lambda lost_id: self._send_all())
            self._take(reply)
            if self._uploads:
                self._uploads.append(upload)
        return Added(reply["added"], reply["skipped"])

    async def _keyframes(self, **options: Any) -> list[Keyframe]:
        """The overview that the model sees with these options, in its order."""
        described = await self._describe(options)
        return [Keyframe(*map(frame.get, Keyframe._fields)) for frame in described["keyframes"]]

    async def _search(self, text: str, limit: int = 10) -> list[Hit]:
        """The frames that match a text, best first."""
        query = {"query": text, "limit": limit}
        reply = await self._stored(
            lambda: self._call("get", f"{route(str(self.id))}/search", query)
        )
        return [Hit(*map(frame.get, Hit._fields)) for frame in reply["data"]]

    async def _describe(self, options: dict[str, Any]) -> dict[str, Any]:
        """What the server says of the scene under these options."""
        query = {name: str(value) for name, value in options.items() if value is not None}
        if "show" in query:
            query["show"] = ",".join(map(str, Options.parse(options).show))
        reply = await self._stored(lambda: self._call("get", route(str(self.id)), query))
        self.revision = reply["revision"]
        if not self._uploads or reply["frames"] >= self.frames:  # or an append has overtaken it
            self._take(reply)
        return reply

    async def _ask(self, question: str, **keywords: Any) -> Any:
        """Keywords are the `merge3d` options, and any of the SDK's such as `max_tokens`."""
        return await self._chat([{"role": "user", "content": question}], keywords)

    async def _locate(self, frame: int | Keyframe | Hit, **target: Any) -> Place:
        """Where a `pixel`, `bbox_2d` or `bbox_3d` of a frame is. See the route for `units`."""
        body = {"frame": frame.index if isinstance(frame, Keyframe | Hit) else frame, **target}
        body = json.loads(json.dumps(body, default=lambda array: array.tolist()))
        reply = self._stored(lambda: self._call("post", f"{route(str(self.id))}/locate", body=body))
        return Place(**await reply)

    async def _find(self, thing: str, **keywords: Any) -> Place:
        """Ask the model where something is, and measure that place with the depth."""
        kind = (await self._call("get", "/limits"))["box"]
        described = await self._describe(_options(keywords))
        count = len(described["keyframes"]) + described["focus"]
        asked: dict[str, Any] = {"temperature": 0, "max_tokens": 200, "frame_labels": True}
        asked |= {"response_format": _box_format(kind, count)} | keywords
        question = (
            f"Locate the {thing}. Give the first frame that shows it clearly and its bounding box "
            f'in that frame, as JSON with the keys "frame" and "{kind}".'
        )
        answer = await self._ask(question, **asked)
        text = await ready(answer.read())
        if answer.finish_reason == "length":
            raise ValueError(f"the model gave no whole box: {text:.200}")
        found = json.loads(text)
        if found["frame"] >= len(answer.keyframes):
            raise ValueError(f"the model named a frame that it was not shown: {text:.200}")
        frame = answer.keyframes[found["frame"]]
        place = await self._locate(frame, units="model", **{kind: found[kind]})
        return place._replace(point=place.surface or place.point)

    def conversation(self, **keywords: Any) -> "Conversation":
        """Keywords, as for `ask`, hold for every turn."""
        return Conversation(self, keywords)

    async def _delete(self) -> None:
        async with self._changing:
            if self.id:
                with suppress(openai.NotFoundError):
                    await self._call("delete", route(self.id))
                self.id = None if self._uploads else self.id

    async def _chat(self, turns: list[Any], keywords: dict[str, Any]) -> Any:
        """The scene comes before the first thing that the user says."""
        options, first = _options(keywords), [turn["role"] for turn in turns].index("user")
        others = {name: value for name, value in keywords.items() if name not in options}

        def request() -> Any:
            scene = {"type": "image_url", "image_url": {"url": f"scene:{self.id}"}}
            text = {"type": "text", "text": turns[first]["content"]}
            opening = {"role": "user", "content": [scene, text]}
            body = {
                "model": "",  # whichever the server has
                "messages": [*turns[:first], opening, *turns[first + 1 :]],
                "stream": True,
                "stream_options": {"include_usage": True},
                **others,
                "extra_headers": self._headers | others.get("extra_headers", {}),
                "extra_body": {"merge3d": options} | others.get("extra_body", {}),
            }
            return self._api.chat.completions.with_raw_response.create(**body)

        response = await self._stored(request)
        indices = shown(response.headers)
        # Another client may have replaced a named scene. One with no name only grows.
        known = self._known if self._uploads else {}
        if missing := [index for index in indices if index not in known]:
            listed = await self._call("get", listing(str(self.id), missing))
            known |= {f["index"]: Keyframe(*map(f.get, Keyframe._fields)) for f in listed["data"]}
        kind = Answer if isinstance(self._api, openai.OpenAI) else AsyncAnswer
        return kind(response.headers, response.parse(), [known[i] for i in indices])

    async def _stored(self, request: Any, upload: Any = None) -> Any:
        """The request's result, once the server has the scene."""
        if scene_id := self.id:
            try:
                return await ready(request())
            except openai.NotFoundError:  # evicted, or held by a replica that has died
                if not self._uploads:
                    raise
        await (upload or self._upload)(scene_id)
        return await ready(request())

    async def _send_all(self) -> None:
        if self.name:  # a server would only refuse it once it had all the files
            with suppress(openai.NotFoundError, openai.InternalServerError):
                await self._call("get", listing(self.name, [0]))
                raise NameTakenError(
                    f"a scene named {self.name!r} exists: append to it, or delete it"
                )
        reply: dict[str, Any] = {"id": None, "frames": 0}
        for upload in self._uploads:
            reply = await self._send(upload, reply["id"], reply["frames"])
        self._take(reply)
        if self.name:
            self._uploads = []

    async def _send(self, upload: Upload, scene_id: str | None, stored_frames: int) -> Any:
        upload.check(await self._call("get", "/limits"), stored_frames)
        body: dict[str, Any]
        if scene_id:
            path, body = f"{route(scene_id)}/frames", {"only_new": upload.only_new}
        else:
            path, body = "/scenes", {"name": self.name}
        # The SDK's retries carry the same key, so one whose reply was lost adds nothing.
        headers = {"Content-Type": "multipart/form-data", "Idempotency-Key": secrets.token_hex(16)}
        body["times"] = upload.times
        fields = {name: value for name, value in body.items() if value} or None
        options = {"headers": self._headers | headers}
        with upload.files(stored_frames) as files:
            sent = self._api.post(path, cast_to=object, body=fields, files=files, options=options)
            return await ready(sent)

    async def _call(self, method: str, path: str, params: Any = None, **body: Any) -> Any:
        options = {"headers": self._headers, "params": params or {}}
        return await ready(
            getattr(self._api, method)(path, cast_to=object, options=options, **body)
        )

    def _take(self, reply: dict[str, Any]) -> None:
        self.id, self.name = reply["id"], reply["name"]
        self.frames, self.visual_tokens = reply["frames"], reply["visual_tokens"]


class AsyncScene(_Scene):
    upload = _Scene._upload
    append = _Scene._append
    keyframes = _Scene._keyframes
    describe = _Scene._describe
    search = _Scene._search
    ask = _Scene._ask
    locate = _Scene._locate
    find = _Scene._find
    delete = _Scene._delete


class Scene(_Scene):
    upload = blocking(_Scene._upload)
    append = blocking(_Scene._append)
    keyframes = blocking(_Scene._keyframes)
    describe = blocking(_Scene._describe)
    search = blocking(_Scene._search)
    ask = blocking(_Scene._ask)
    locate = blocking(_Scene._locate)
    find = blocking(_Scene._find)
    delete = blocking(_Scene._delete)


class Conversation:
    """Questions about one scene, each of which knows the earlier ones and their answers."""

    def __init__(self, scene: _Scene, keywords: dict[str, Any]) -> None:
        self._scene, self._keywords = scene, dict(keywords)
        system = self._keywords.pop("system", None)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[tuple[str, Answer | AsyncAnswer]] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        """An answer counts as far as it has been read. A turn with none is left out."""
        pairs = [(question, answer.text) for question, answer in self._turns if answer.text]
        return self._opening + [
            {"role": role, "content": text.strip()}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def ask(self, question: str, **keywords: Any) -> Any:
        """As the scene's `ask`, and awaited where that is."""
        ask = blocking(self._ask) if isinstance(self._scene, Scene) else self._ask
        return ask(question, keywords)

    async def _ask(self, question: str, keywords: dict[str, Any]) -> Any:
        turns = [*self.messages, {"role": "user", "content": question}]
        answer = await self._scene._chat(turns, self._keywords | keywords)
        self._turns.append((question, answer))
        return answer


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in Options.model_fields}


def _box_format(kind: str, frames: int) -> dict[str, Any]:
    length, number = (9, {"type": "number"}) if kind == "bbox_3d" else (4, _COORDINATE)
    box = {"type": "array", "items": number, "minItems": length, "maxItems": length}
    fields = {"frame": {"enum": list(range(frames))}, kind: box}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    closed = schema | {"additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "place", "schema": closed}}
