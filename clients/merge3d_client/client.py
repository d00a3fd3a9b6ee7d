"""A server's scenes, on the OpenAI SDK."""

import warnings
from typing import Any, Generic, TypeVar

import openai

from merge3d.errors import InputError, InputWarning
from merge3d_client.address import connection
from merge3d_client.frames import route
from merge3d_client.scene import AsyncScene, Scene
from merge3d_client.upload import Progress, Upload
from merge3d_client.waiting import blocking, ready

S = TypeVar("S", Scene, AsyncScene)


class _Client(Generic[S]):
    openai: Any
    _kind: type[S]

    def scene(
        self,
        frames: Any,
        progress: Progress | None = None,
        depths: Any = None,
        cameras: Any = None,
        times: Any = None,
        **stated: Any,
    ) -> S:
        """A folder, a capture, a video, or a list of files, their contents, PIL images or arrays.

        `depths` holds a file or an array for each frame, and `cameras` is their JSON: a file or
        a mapping. `times` holds each frame's seconds. The other keywords say how a capture is
        read: depth_scale, intrinsics, every, colour_topic, depth_topic and world_frame.
        Nothing is sent before the scene is used.
        """
        return self._kind(self.openai, Upload(frames, progress, depths, cameras, times, **stated))

    async def _store(self, name: str, frames: Any, **more: Any) -> S:
        """Keep a scene on the server's disk under a name. The arguments are those of `scene`."""
        if not name:
            raise InputError("a scene's name cannot be empty")
        scene = self._kind(self.openai, Upload(frames, **more), name)
        await scene._upload()
        return scene

    async def _open(self, name_or_id: str) -> S:
        scene = self._kind(self.openai, None, name_or_id)
        await scene._keyframes()
        return scene

    async def _delete(self, name_or_id: str) -> None:
        """Delete a scene without opening it, which a damaged one would refuse."""
        scene = self._kind(self.openai, None, name_or_id)
        await scene._call("delete", route(name_or_id))

    async def _scenes(self) -> list[dict[str, Any]]:
        """The named scenes, each with its `id`, `name`, `frames` and `visual_tokens`."""
        listed = await ready(self.openai.get("/scenes", cast_to=object))
        for scene in listed.get("unreadable", ()):
            warnings.warn(f"{scene['id']} is left out: {scene['reason']}", InputWarning, 2)
        return listed["data"]


class Client(_Client[Scene]):
    """`settings` go to the SDK's client, which is `self.openai`."""

    _kind = Scene
    store = blocking(_Client[Scene]._store)
    open = blocking(_Client[Scene]._open)
    delete = blocking(_Client[Scene]._delete)
    scenes = blocking(_Client[Scene]._scenes)

    def __init__(self, url: str | None = None, api_key: str | None = None, **settings: Any) -> None:
        self.openai = openai.OpenAI(**connection(url, api_key) | settings)


class AsyncClient(_Client[AsyncScene]):
    _kind = AsyncScene
    store = _Client[AsyncScene]._store
    open = _Client[AsyncScene]._open
    delete = _Client[AsyncScene]._delete
    scenes = _Client[AsyncScene]._scenes

    def __init__(self, url: str | None = None, api_key: str | None = None, **settings: Any) -> None:
        self.openai = openai.AsyncOpenAI(**connection(url, api_key) | settings)
