"""Uploads, URLs and stored scenes to frames, off the event loop."""

import asyncio
import secrets
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import Any

from starlette.datastructures import UploadFile

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.errors import InputError
from merge3d.media.reader import Reader, Source
from merge3d.options import Options
from merge3d.scene import Frame
from merge3d_server.api.metrics import report
from merge3d_server.api.urls import Urls
from merge3d_server.settings import MB, Settings

Media = Sequence[str | UploadFile]


class UnknownSceneError(LookupError):
    def __init__(self) -> None:
        super().__init__("no such scene: it was deleted, evicted or never stored here")


class SceneStore:
    """Uploaded scenes, in memory. The least recently used make room for new ones."""

    def __init__(self, capacity: int) -> None:
        self.cache: ByteCache[list[Frame]] = ByteCache(capacity)

    def add(self, frames: list[Frame]) -> str:
        scene_id = secrets.token_hex(16)
        if not self.cache.put(scene_id, frames, sum(frame.nbytes for frame in frames)):
            raise InputError(f"the scene is larger than the store's {self.cache.capacity // MB} MB")
        return scene_id

    def get(self, scene_id: str) -> list[Frame]:
        if (frames := self.cache.get(scene_id)) is None:
            raise UnknownSceneError
        return frames

    def pop(self, scene_id: str) -> list[Frame]:
        if (frames := self.cache.pop(scene_id)) is None:
            raise UnknownSceneError
        return frames


class Intake:
    def __init__(self, layout: Layout, settings: Settings, urls: Urls, cores: int) -> None:
        self.layout, self._defaults = layout, settings.defaults.model_dump()
        self.reader = Reader(layout, settings, settings.frame_cache_mb * MB, report, cores)
        self.scenes = SceneStore(settings.scene_store_mb * MB)
        self._urls, self._max_mb = urls, settings.max_body_mb
        self._threads = ThreadPoolExecutor(settings.max_requests)

    def options(self, given: Mapping[str, Any]) -> Options:
        """A request's options over the server's defaults."""
        options = Options.parse(self._defaults | dict(given))
        self.layout.check(options.fit)
        return options

    async def read(self, media: Media) -> list[list[Frame]]:
        """The frames of each medium. Cancelling the task stops the decoding."""
        if not media:
            return []
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(self._threads.submit(self._read, media, cancelled))
        finally:
            cancelled.set()

    def _read(self, media: Media, cancelled: threading.Event) -> list[list[Frame]]:
        self.reader.check_count(len(media))
        sources: list[Source] = []
        room = self._max_mb * MB
        with ExitStack() as stack:
            for number, medium in enumerate(media, 1):
                if isinstance(medium, UploadFile):
                    sources.append(medium.file)
                elif medium.startswith("scene:"):
                    sources.append(self.scenes.get(medium.removeprefix("scene:")))
                else:
                    file = stack.enter_context(SpooledTemporaryFile(4 * MB))
                    sources.append(file)
                    try:
                        for chunk in self._urls.chunks(medium):
                            if (room := room - len(chunk)) < 0:
                                raise InputError(f"the media pass the limit of {self._max_mb} MB")
                            if cancelled.is_set():
                                raise CancelledError
                            file.write(chunk)
                    except (ValueError, OSError) as error:
                        raise InputError(f"frame {number} of {len(media)}: {error}") from None
            return self.reader.read(sources, cancelled)
