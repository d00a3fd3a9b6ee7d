"""Keeps a scene on a server. One with no name is sent again whenever the server has lost it."""

import asyncio
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import openai

from merge3d.errors import InputError, NameTakenError
from merge3d_client.contents import cameras_json
from merge3d_client.frames import Keyframe, listing, route, session
from merge3d_client.upload import Progress, Upload
from merge3d_client.waiting import ThreadLock, ready


class Added(NamedTuple):
    """Of the frames given to `append`."""

    new: int
    known: int  # with `only_new`, those that the scene had already


class Edit(NamedTuple):
    method: str
    path: str  # below the scene's route
    body: Any = None


class SceneHandle:
    def __init__(self, api: Any, upload: Upload | None, name: str | None = None) -> None:
        """With no `upload`, the server has the scene, and `name` may also be its id."""
        self.id: str | None = None if upload else name
        self.name = name if upload else None
        self.frames = self.visual_tokens = 0  # known after the upload
        self._api = api
        self._writes: list[Upload | Edit] = [upload] if upload else []  # that make the scene
        self._known: dict[int, Keyframe] = {}
        self._headers = session(name)
        self._changing = ThreadLock() if isinstance(api, openai.OpenAI) else asyncio.Lock()
        self.revision: str | None = None  # known once it has been opened
        self.metres: bool | None = None  # and so is whether it measures,
        self.reason: str | None = None  # and if not, why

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
        **stated: Any,
    ) -> Added:
        """Add frames at the end. The arguments are those of `Client.scene`.

        With `only_new`, frames that the scene has already are left out.
        """
        upload = Upload(frames, progress, depths, cameras, times, only_new, **stated)
        reply = await self._write(upload)
        return Added(reply["added"], reply["skipped"])

    async def _set_cameras(self, cameras: Any) -> None:
        """New cameras for all frames, as a file or a mapping. Keys that are left out stay."""
        await self._write(Edit("put", "cameras", cameras_json(cameras, self.frames)))

    async def _remove(self, *frames: Any) -> None:
        """Each is an index, a keyframe, a hit, or several of those. The later frames move up."""
        indices = sorted(set(_indices(frames)))
        if not indices:
            raise InputError("name at least one frame to remove")
        await self._write(Edit("delete", "frames?" + "&".join(f"index={i}" for i in indices)))

    async def _export(self, path: str | os.PathLike[str]) -> None:
        """Write a zip from which `store` makes the same scene. It appears once it is whole."""
        partial = Path(path).with_name(f".{secrets.token_hex(8)}.part")
        # Without this header, the SDK would read the whole zip into memory.
        headers = self._headers | {"X-Stainless-Raw-Response": "stream"}
        options = {"headers": headers, "timeout": None}

        def request() -> Any:
            return self._api.get(f"{route(str(self.id))}/export", cast_to=bytes, options=options)

        try:
            with partial.open("xb") as file:
                response = await self._stored(request)
                try:
                    await _download(response.iter_bytes(), file)
                finally:
                    await ready(response.close())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except httpx2.TransportError:
            raise ConnectionError("the export was cut off, and nothing was written") from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            partial.unlink(missing_ok=True)

    async def _delete(self) -> None:
        async with self._changing:
            if self.id:
                with suppress(openai.NotFoundError):
                    await self._call("delete", route(self.id))
                self.id = None if self._writes else self.id

    async def _write(self, write: Upload | Edit) -> Any:
        async with self._changing:

            def send() -> Any:
                return self._send(write, {"id": self.id, "frames": self.frames})

            reply = await self._stored(send, lambda lost_id: self._send_all())
            self._take(reply)
            if self._writes:
                self._writes.append(write)
            if isinstance(write, Edit):
                self._known = {}
        return reply

    async def _stored(self, request: Any, upload: Any = None) -> Any:
        """The request's result, once the server has the scene."""
        if scene_id := self.id:
            try:
                return await ready(request())
            except openai.NotFoundError:  # evicted, or held by a replica that has died
                if not self._writes or await self._exists(scene_id):
                    raise
        await (upload or self._upload)(scene_id)
        return await ready(request())

    async def _exists(self, scene_id: str) -> bool:
        """A 404 may also be about one of its frames."""
        with suppress(openai.NotFoundError):
            return bool(await self._call("get", listing(scene_id, [0])))
        return False

    async def _send_all(self) -> None:
        if self.name:  # a server would only refuse it once it had all the files
            with suppress(openai.NotFoundError, openai.InternalServerError):
                await self._call("get", listing(self.name, [0]))
                raise NameTakenError(
                    f"a scene named {self.name!r} exists: append to it, or delete it"
                )
        scene: dict[str, Any] = {"id": None, "frames": 0}
        try:
            for write in self._writes:
                await self._send(write, scene)
        except Exception:
            if scene["id"]:  # a large scene takes several requests, and half of it is no use
                with suppress(openai.APIError):
                    await self._call("delete", route(scene["id"]))
            raise
        self._take(scene)
        if self.name:
            self._writes = []

    async def _send(self, write: Upload | Edit, scene: dict[str, Any]) -> dict[str, Any]:
        """`scene` is what the server last said of it, and is kept up to date."""
        if isinstance(write, Edit):
            path, send = f"{route(scene['id'])}/{write.path}", getattr(self._api, write.method)
            options = self._once("application/json")
            scene |= await ready(send(path, cast_to=object, content=write.body, options=options))
            return scene
        counts = {"added": 0, "skipped": 0}
        for batch in write.batches(await self._call("get", "/limits"), scene["frames"]):
            path, body = "/scenes", dict[str, Any](name=self.name)
            if scene["id"]:
                path, body = f"{route(scene['id'])}/frames", {"only_new": write.only_new}
            body["times"] = write.times(batch)
            fields = {name: value for name, value in body.items() if value} or None
            options = self._once("multipart/form-data")
            with write.files(batch, scene["frames"]) as files:
                sent = self._api.post(
                    path, cast_to=object, body=fields, files=files, options=options
                )
                reply = await ready(sent)
            counts = {name: count + reply.get(name, 0) for name, count in counts.items()}
            scene |= reply | counts
        return scene

    def _once(self, content_type: str) -> dict[str, Any]:
        """The SDK's retries carry the same key, so one whose reply was lost changes nothing."""
        headers = {"Content-Type": content_type, "Idempotency-Key": secrets.token_hex(16)}
        return {"headers": self._headers | headers}

    async def _call(self, method: str, path: str, params: Any = None, **body: Any) -> Any:
        options = {"headers": self._headers, "params": params or {}}
        return await ready(
            getattr(self._api, method)(path, cast_to=object, options=options, **body)
        )

    def _take(self, reply: dict[str, Any]) -> None:
        self.id, self.name = reply["id"], reply["name"]
        self.frames, self.visual_tokens = reply["frames"], reply["visual_tokens"]
        self.metres, self.reason = reply.get("metres"), reply.get("reason")


def _indices(frames: Any) -> list[int]:
    if hasattr(frames, "source"):
        return [frames.index]
    if hasattr(frames, "__iter__") and not isinstance(frames, str):
        return [index for frame in frames for index in _indices(frame)]
    return [int(frames)]


async def _download(chunks: Any, file: Any) -> None:
    if hasattr(chunks, "__aiter__"):
        async for chunk in chunks:
            file.write(chunk)
    else:
        file.writelines(chunks)
