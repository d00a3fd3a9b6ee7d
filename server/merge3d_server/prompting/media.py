"""A request's URLs and uploads to the scene that the model sees, off the event loop."""

import asyncio
import io
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

from merge3d.capture.loader import Announce, Loaded, Loader, Medium, SentClip
from merge3d.capture.reader import Files
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.index.focus import focus_frames
from merge3d.index.search import Index
from merge3d.media.decoder import check_cancelled
from merge3d.media.files import evenly_spaced
from merge3d.media.limits import check_frames
from merge3d.options import Options
from merge3d_server.prompting.urls import MediaUrl, Payloads, Urls
from merge3d_server.settings import MB, Settings
from merge3d_server.store import SceneStore

T = TypeVar("T")
STORED = "scene:"


class _Spool(SpooledTemporaryFile[bytes]):
    def fileno(self) -> int:
        """Pillow asks for it if there is one, which would move a small file to the disk."""
        raise io.UnsupportedOperation


class MediaLoader:
    def __init__(
        self, loader: Loader, index: Index | None, store: SceneStore, urls: Urls, settings: Settings
    ) -> None:
        self._index = index
        self._loader, self._store, self._urls, self._settings = loader, store, urls, settings
        self._threads = ThreadPoolExecutor(settings.max_requests)

    async def run(self, work: Callable[[threading.Event], T]) -> T:
        """In a thread. The event is set when the task is cancelled."""
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(self._threads.submit(work, cancelled))
        finally:
            cancelled.set()

    async def load(
        self,
        media: Sequence[MediaUrl] | Files,
        options: Options,
        payloads: Payloads | None = None,
        questions: list[str] | None = None,
        head_start: Announce | None = None,
    ) -> Loaded:
        """The URLs that a conversation lists, or the files of one upload.

        Each of the `questions` brings frames of its own. With None, only the overview is loaded.
        """

        def work(cancelled: threading.Event) -> Loaded:
            find = partial(focus_frames, self._index, questions, cancelled) if questions else None
            urls = [each for each in media if isinstance(each, MediaUrl)]
            if not urls:
                upload = [each for each in media if isinstance(each, SentFile)]
                return self._loader.load([upload], options, False, cancelled, find, head_start)
            most = self._settings.most_frames if options.keyframes else self._settings.max_frames
            check_frames(len(urls), most)
            with ExitStack() as stack:
                fetched = self._fetch(urls, payloads, options, stack, cancelled)
                return self._loader.load(fetched, options, True, cancelled, find, head_start)

        return await self.run(work)

    def _fetch(
        self,
        urls: list[MediaUrl],
        payloads: Payloads | None,
        options: Options,
        stack: ExitStack,
        cancelled: threading.Event,
    ) -> list[Medium]:
        room = self._settings.max_body_mb * MB
        media: list[Medium] = []
        for place, (url, moving) in enumerate(urls, 1):
            if url.startswith(STORED):
                media.append(self._store.get(url.removeprefix(STORED)))
                continue
            files: list[SentFile[IO[bytes]]] = []
            try:
                for number, chunk in self._urls.chunks(url, payloads):
                    check_cancelled(cancelled)
                    room -= len(chunk)
                    if room < 0:
                        raise InputError(f"the media pass {self._settings.max_body_mb} MB")
                    if number == len(files):
                        check_frames(number + 1, self._settings.most_frames)
                        spool = _Spool(4 * MB)
                        files.append(SentFile(stack.enter_context(spool)))
                    files[-1].picture.write(chunk)
            except ValueError as error:
                raise InputError(f"frame {place} of {len(urls)}: {error}") from None
            if len(files) == 1:
                files = [replace(files[0], moving=moving)]
            # A list of frames is sampled as a video is, unless questions choose from a long one.
            if options.focus == 0 or len(files) <= self._settings.max_frames:
                files = evenly_spaced(
                    files, min(self._settings.video_frames, self._settings.max_frames)
                )
            media.append(SentClip(files) if moving and len(files) > 1 else files)
        return media
