"""Uploads, URLs and stored scenes to frames, off the event loop."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

from merge3d.backbones.layout import Layout
from merge3d.capture.reading import frames_of, read_shown
from merge3d.errors import InputError
from merge3d.media.files import evenly_spaced
from merge3d.media.reader import File, Reader, check_frames
from merge3d.options import TUNED, Options
from merge3d.scene import Frame
from merge3d_server.api.body import JsonBody, current_body
from merge3d_server.api.forms import CaptureForm
from merge3d_server.api.metrics import report
from merge3d_server.api.store import SceneStore
from merge3d_server.api.urls import Link, Urls
from merge3d_server.settings import MB, Settings

T = TypeVar("T")


@dataclass
class Shown:
    """What the model sees of one medium."""

    sent: int = 0
    frames: dict[int, Frame] = field(default_factory=dict)  # by their index among those sent


class Intake:
    def __init__(self, layout: Layout, settings: Settings, urls: Urls, cores: int) -> None:
        self.layout, self.settings, self._urls = layout, settings, urls
        self.reader = Reader(layout, settings, settings.frame_cache_mb * MB, report, cores)
        self.scenes = SceneStore(settings)
        self._threads = ThreadPoolExecutor(settings.max_requests)

    def options(self, given: Mapping[str, Any]) -> Options:
        """A request's options over the server's defaults."""
        options = Options.parse(self.settings.defaults.model_dump() | dict(given))
        self.layout.check(options.fit)
        if options.method == TUNED and not self.settings.merger:
            raise InputError(f"the method {TUNED} needs a server that was started with --merger")
        if (options.keyframes or 0) > (most := self.settings.max_frames):
            raise InputError(f"keyframes must be 1 to {most}, not {options.keyframes}")
        return options

    async def run(self, work: Callable[[threading.Event], T]) -> T:
        """In a thread. The event is set when the task is cancelled."""
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(self._threads.submit(work, cancelled))
        finally:
            cancelled.set()

    async def read(self, media: Sequence[Link | CaptureForm], keyframes: int | None) -> list[Shown]:
        work = partial(self._read, media, keyframes, current_body.get())
        return await self.run(work) if media else []

    def _read(
        self,
        media: Sequence[Any],
        keyframes: int | None,
        body: JsonBody | None,
        cancelled: threading.Event,
    ) -> list[Shown]:
        most = self.settings.max_frames
        if isinstance(form := media[0], CaptureForm):
            files, ranges = form.files(), form.ranges()
            thinned = keyframes or ranges or len(files) > most
            return self._inline([files], ranges, keyframes, bool(thinned), cancelled)

        # Text may refer to frames that are sent beside a stored scene, so all of them stay.
        stored = {
            index: self.scenes.keyframes(
                self.scenes.get(link.url.removeprefix("scene:")), keyframes
            )
            for index, link in enumerate(media)
            if link.url.startswith("scene:")
        }
        thinned = bool(keyframes and not stored)
        check_frames(len(media), self.settings.most_frames if thinned else most)
        check_frames(from_store := sum(len(shots) for _, shots in stored.values()), most)
        with ExitStack() as stack:
            groups = self._fetch(media, body, stack, cancelled)
            shown = self._inline(groups, (), keyframes, thinned, cancelled)
        check_frames(from_store + sum(len(each.frames) for each in shown), most)
        for index, (header, shots) in stored.items():
            frames = frames_of(self.reader, list(shots.values()), cancelled)
            shown[index] = Shown(header.frames, dict(zip(shots, frames, strict=True)))
        return shown

    def _inline(
        self,
        groups: list[list[File]],
        ranges: Sequence[Any],
        keyframes: int | None,
        thinned: bool,
        cancelled: threading.Event,
    ) -> list[Shown]:
        files = [file for group in groups for file in group]
        counts, frames = read_shown(self.reader, files, ranges, keyframes, thinned, cancelled)
        shown, lengths, numbers = [], iter(counts), count()
        for group in groups:
            own = list(islice(numbers, sum(islice(lengths, len(group)))))
            shown.append(Shown(len(own), {i: frames[n] for i, n in enumerate(own) if n in frames}))
        return shown

    def _fetch(
        self, links: Sequence[Link], body: JsonBody | None, stack: ExitStack, stop: threading.Event
    ) -> list[list[File]]:
        """The files behind each link. A list of frames is sampled as a video is."""
        room, groups = self.settings.max_body_mb * MB, []
        for place, link in enumerate(links, 1):
            files: list[File] = []
            try:
                stored = link.url.startswith("scene:")
                for number, chunk in () if stored else self._urls.chunks(link.url, body):
                    if (room := room - len(chunk)) < 0:
                        raise InputError(f"the media pass {self.settings.max_body_mb} MB")
                    if stop.is_set():
                        raise CancelledError
                    if number == len(files):
                        check_frames(number + 1, self.settings.most_frames)
                        spool = SpooledTemporaryFile(4 * MB)  # noqa: SIM115
                        files.append(File(stack.enter_context(spool)))
                    files[-1].content.write(chunk)
            except ValueError as error:
                raise InputError(f"frame {place} of {len(links)}: {error}") from None
            lone = [File(file.content, moving=link.moving) for file in files[:1]]
            groups.append(evenly_spaced(files, self.reader.video_frames) if files[1:] else lone)
        return groups
