"""What can be asked of a scene on a server."""

import json
from typing import Any

import openai

from merge3d.errors import InputError, NotFoundError
from merge3d.options import Options
from merge3d_client.answer import Answer, AsyncAnswer
from merge3d_client.frames import Keyframe, listing, route, shown
from merge3d_client.results import Hit, Place, SceneObject, Separation
from merge3d_client.stored import SceneHandle
from merge3d_client.waiting import blocking


class _Scene(SceneHandle):
    async def _keyframes(self, **options: Any) -> list[Keyframe]:
        """The overview that the model sees with these options, in its order."""
        described = await self._describe(options)
        return [Keyframe(*map(frame.get, Keyframe._fields)) for frame in described["keyframes"]]

    async def _search(self, text: str, limit: int = 10) -> list[Hit]:
        """The frames that match a text, best first."""
        reply = await self._get("search", {"query": text, "limit": limit})
        return [Hit(*map(frame.get, Hit._fields)) for frame in reply["data"]]

    async def _describe(self, options: dict[str, Any] | None = None) -> dict[str, Any]:
        """What the server says of the scene under these options."""
        options, writes = options or {}, len(self._writes)
        query = {name: str(value) for name, value in options.items() if value is not None}
        if "show" in query:
            query["show"] = ",".join(map(str, Options.parse(options).show))
        reply = await self._stored(lambda: self._call("get", route(str(self.id)), query))
        self.revision = reply["revision"]
        if len(self._writes) <= writes:  # or a write has overtaken it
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

    async def _objects(self, text: str | None = None) -> list[SceneObject]:
        """The objects that a text names, best first. With none, an inventory."""
        if text is not None and not text.strip():
            raise InputError("the query is empty")
        reply = await self._get("objects", {"query": text} if text else {})
        return list(map(SceneObject.of, reply["data"]))

    async def _distance(self, a: str | SceneObject, b: str | SceneObject) -> Separation:
        """Between the nearest surfaces. Each is a text, an object, or an object's id."""
        first, second = (end.id if isinstance(end, SceneObject) else end for end in (a, b))
        return Separation.of(await self._get("distance", {"from": first, "to": second}))

    async def _find(self, thing: str, **keywords: Any) -> Place:
        """Where the best such object is, and the frame that shows it. Keywords have no effect."""
        found = await self._objects(thing)
        if found and (point := found[0].point):
            return Place(point, found[0].bbox_3d, None, found[0].frame, found[0].bbox_2d)
        described = await self._describe()
        if not found:
            looked = f"{described['views']} views of the scene's {self.frames} frames"
            raise NotFoundError(f"no {thing} was found in {looked}")
        reason = self.reason or "it has no depth there"
        raise NotFoundError(f"the {thing} is in frame {found[0].frame}, with no metres: {reason}")

    async def _get(self, below: str, query: dict[str, Any]) -> Any:
        return await self._stored(
            lambda: self._call("get", f"{route(str(self.id))}/{below}", query)
        )

    def conversation(self, **keywords: Any) -> "Conversation":
        """Keywords, as for `ask`, hold for every turn."""
        return Conversation(self, keywords)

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
        # Another client may have replaced a named scene. One with no name is this object's.
        known = self._known if self._writes else {}
        if missing := [index for index in indices if index not in known]:
            listed = await self._call("get", listing(str(self.id), missing))
            known |= {f["index"]: Keyframe(*map(f.get, Keyframe._fields)) for f in listed["data"]}
        kind = Answer if isinstance(self._api, openai.OpenAI) else AsyncAnswer
        return kind(response.headers, response.parse(), [known[i] for i in indices])


class AsyncScene(_Scene):
    upload = _Scene._upload
    append = _Scene._append
    set_cameras = _Scene._set_cameras
    remove = _Scene._remove
    export = _Scene._export
    keyframes = _Scene._keyframes
    describe = _Scene._describe
    search = _Scene._search
    ask = _Scene._ask
    locate = _Scene._locate
    find = _Scene._find
    objects = _Scene._objects
    distance = _Scene._distance
    delete = _Scene._delete


class Scene(_Scene):
    upload = blocking(_Scene._upload)
    append = blocking(_Scene._append)
    set_cameras = blocking(_Scene._set_cameras)
    remove = blocking(_Scene._remove)
    export = blocking(_Scene._export)
    keyframes = blocking(_Scene._keyframes)
    describe = blocking(_Scene._describe)
    search = blocking(_Scene._search)
    ask = blocking(_Scene._ask)
    locate = blocking(_Scene._locate)
    find = blocking(_Scene._find)
    objects = blocking(_Scene._objects)
    distance = blocking(_Scene._distance)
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
