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
from merge3d.media.files import evenly_spaced
from merge3d.media.reader import File, Reader, Source
from merge3d.options import Options
from merge3d.scene import Frame
from merge3d_server.api.body import JsonBody, current_body
from merge3d_server.api.metrics import report
from merge3d_server.api.urls import Link, Urls
from merge3d_server.settings import MB, Settings

Media = Sequence[Link | File]
LISTED_FRAMES = 4096  # in one URL, before they are sampled as a video's


def uploaded(files: Sequence[UploadFile]) -> list[File]:
    """A form's images, or its one video."""
    return [File(file.file, file.filename or "", len(files) == 1) for file in files]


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
            work = self._threads.submit(self._read, media, current_body.get(), cancelled)
            return await asyncio.wrap_future(work)
        finally:
            cancelled.set()

    def _read(
        self, media: Media, body: JsonBody | None, cancelled: threading.Event
    ) -> list[list[Frame]]:
        self.reader.check_count(len(media))
        room = self._max_mb * MB

        def fetch(link: Link) -> Sequence[Source]:
            nonlocal room
            files: list[File] = []
            for number, chunk in self._urls.chunks(link.url, body):
                if (room := room - len(chunk)) < 0:
                    raise InputError(f"the media pass the limit of {self._max_mb} MB")
                if number == LISTED_FRAMES:
                    raise InputError(f"it lists too many frames; the limit is {LISTED_FRAMES:,}")
                if cancelled.is_set():
                    raise CancelledError
                if number == len(files):
                    spool = SpooledTemporaryFile(4 * MB)  # noqa: SIM115
                    files.append(File(stack.enter_context(spool)))
                files[-1].content.write(chunk)
            if len(files) == 1:
                return [File(files[0].content, moving=link.moving)]
            return evenly_spaced(files, self.reader.video_frames)

        groups: list[Sequence[Source]] = []
        with ExitStack() as stack:
            for number, medium in enumerate(media, 1):
                if isinstance(medium, File):
                    groups.append([medium])
                elif medium.url.startswith("scene:"):
                    groups.append([self.scenes.get(medium.url.removeprefix("scene:"))])
                else:
                    try:
                        groups.append(fetch(medium))
                    except (ValueError, OSError) as error:
                        raise InputError(f"frame {number} of {len(media)}: {error}") from None
            read = iter(self.reader.read([s for group in groups for s in group], cancelled))
        return [[frame for _ in group for frame in next(read)] for group in groups]
