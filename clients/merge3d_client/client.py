"""Scenes that are uploaded once, and again whenever the server has lost them."""

import secrets
from contextlib import suppress
from typing import Any, Generic, TypeVar

import openai

from merge3d.options import Options
from merge3d_client.address import DEFAULT_URL, connection
from merge3d_client.answer import Answer, AsyncAnswer
from merge3d_client.upload import Progress, Upload

Api = TypeVar("Api", openai.OpenAI, openai.AsyncOpenAI)


class _Scene(Generic[Api]):
    """The requests of a scene. Its subclasses send them."""

    def __init__(self, api: Api, frames: Any, progress: Progress | None) -> None:
        self.id: str | None = None
        self.frames = self.visual_tokens = 0  # known after the upload
        self._api: Api = api
        self._upload = Upload(frames, progress)
        # A balancer hashes this header, so all the scene's requests reach one replica.
        self._headers = {"X-Session-ID": secrets.token_hex(16)}

    def _post(self, files: Any) -> Any:
        headers = self._headers | {"Content-Type": "multipart/form-data"}
        return self._api.post("/scenes", cast_to=object, files=files, options={"headers": headers})

    def _stored(self, reply: dict[str, Any]) -> None:
        self.id, self.frames, self.visual_tokens = (
            reply[key] for key in ("id", "frames", "visual_tokens")
        )

    def _delete(self) -> Any:
        path, self.id = f"/scenes/{self.id}", None
        return self._api.delete(path, cast_to=object, options={"headers": self._headers})

    def _chat(self, question: str, keywords: dict[str, Any]) -> Any:
        options = {name: value for name, value in keywords.items() if name in Options.model_fields}
        others = {name: value for name, value in keywords.items() if name not in options}
        content = [
            {"type": "image_url", "image_url": {"url": f"scene:{self.id}"}},
            {"type": "text", "text": question},
        ]
        request: dict[str, Any] = {
            "model": "",  # whichever the server has
            "messages": [{"role": "user", "content": content}],
            "stream": True,
            "stream_options": {"include_usage": True},
            **others,
            "extra_headers": self._headers | others.get("extra_headers", {}),
            "extra_body": {"merge3d": options} | others.get("extra_body", {}),
        }
        return self._api.chat.completions.with_raw_response.create(**request)


class Scene(_Scene[openai.OpenAI]):
    def upload(self) -> None:
        """`ask` does this when it needs to."""
        with self._upload.files() as files:
            self._stored(self._post(files))

    def ask(self, question: str, **keywords: Any) -> Answer:
        """Keywords are the `merge3d` options, and any of the SDK's such as `max_tokens`."""
        if self.id:
            with suppress(openai.NotFoundError):  # evicted, or held by a replica that has died
                return self._answer(question, keywords)
        self.upload()
        return self._answer(question, keywords)

    def _answer(self, question: str, keywords: dict[str, Any]) -> Answer:
        response = self._chat(question, keywords)
        return Answer(response.headers, response.parse())

    def delete(self) -> None:
        if self.id:
            with suppress(openai.NotFoundError):
                self._delete()


class AsyncScene(_Scene[openai.AsyncOpenAI]):
    async def upload(self) -> None:
        with self._upload.files() as files:
            self._stored(await self._post(files))

    async def ask(self, question: str, **keywords: Any) -> AsyncAnswer:
        if self.id:
            with suppress(openai.NotFoundError):
                return await self._answer(question, keywords)
        await self.upload()
        return await self._answer(question, keywords)

    async def _answer(self, question: str, keywords: dict[str, Any]) -> AsyncAnswer:
        response = await self._chat(question, keywords)
        return AsyncAnswer(response.headers, response.parse())

    async def delete(self) -> None:
        if self.id:
            with suppress(openai.NotFoundError):
                await self._delete()


class Client:
    """`settings` go to the SDK's client, which is `self.openai`."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, **settings: Any) -> None:
        self.openai = openai.OpenAI(**connection(url, api_key) | settings)

    def scene(self, frames: Any, progress: Progress | None = None) -> Scene:
        """A folder, a video, or a list of paths, file contents, PIL images or RGB arrays."""
        return Scene(self.openai, frames, progress)


class AsyncClient:
    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, **settings: Any) -> None:
        self.openai = openai.AsyncOpenAI(**connection(url, api_key) | settings)

    def scene(self, frames: Any, progress: Progress | None = None) -> AsyncScene:
        return AsyncScene(self.openai, frames, progress)
