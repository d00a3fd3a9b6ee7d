"""The one way in for media: a file's header is checked against the limits, then it is decoded."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, TypeVar

import av
from PIL import Image, UnidentifiedImageError

from merge3d.errors import FULL_DISK, InputError
from merge3d.media.headers import FORMATS
from merge3d.media.images import Decoded, Make, Picture, pillow_limit
from merge3d.media.limits import Limits
from merge3d.media.video import Video
from merge3d.meter import Report

T = TypeVar("T")
U = TypeVar("U")
Cancelled = threading.Event | None
"""Setting it abandons the work."""
MAX_THREADS = 16


class Decoder:
    """`label` names a file in an error."""

    def __init__(self, limits: Limits, report: Report, cores: int | None = None) -> None:
        self.video_frames = min(limits.video_frames, limits.max_frames)
        self._most_pixels, self._report = limits.max_frame_pixels, report
        if Image.MAX_IMAGE_PIXELS:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, pillow_limit(self._most_pixels))
        self._count_if_long = limits.count_if_long
        self._threads = min(cores or os.cpu_count() or 1, MAX_THREADS)
        # The slots are shared by all requests, which bounds the full-size images in memory.
        # A request uses at most half of them, so a long one leaves room for others.
        self._slots = threading.Semaphore(2 * self._threads)

    def open(
        self,
        content: IO[bytes],
        label: str,
        moving: bool,
        cancelled: Cancelled,
        long: bool = False,
        turn: int = 1,
    ) -> Picture | Video:
        """With `long`, a long video gives more frames than the model can see at once."""
        with self._blame(label):
            if not content.seek(0, io.SEEK_END):
                raise InputError("the file is empty")
            media = self._open(content, moving, long, turn, partial(check_cancelled, cancelled))
            if media.pixels > self._most_pixels:
                raise Image.DecompressionBombError
        return media

    def decode(
        self, media: Picture | Video, label: str, make: Make[T], cancelled: Cancelled
    ) -> list[T]:
        start = 0.0

        def timed(seen: Decoded) -> T:
            nonlocal start
            decoded = time.perf_counter()
            self._report("decode", decoded - start)
            made = make(seen)
            start = time.perf_counter()
            self._report("preprocess", start - decoded)
            return made

        with self._slots, self._blame(label):
            check_cancelled(cancelled)
            start = time.perf_counter()
            made = media.decode(timed, partial(check_cancelled, cancelled))
        self._report("frames_decoded", len(made))
        return made

    def map(self, work: Callable[[U], T], items: Iterable[U]) -> list[T]:
        """On one request's share of the threads."""
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(work, items))

    def _open(
        self, content: IO[bytes], moving: bool, long: bool, turn: int, check: Callable[[], None]
    ) -> Picture | Video:
        """The content decides what a file is, whatever its name or MIME type says."""
        video = partial(Video, content, self.video_frames, self._most_pixels, check)
        if long:
            video = partial(video, count_if_long=self._count_if_long)
        with suppress(UnidentifiedImageError, SyntaxError):
            picture = Picture(content, self.video_frames if moving else 1, turn)
            return video(jpegs=True) if moving and picture.is_stream() else picture
        try:
            return video()
        except av.FFmpegError:
            raise InputError(f"it is not a whole image ({', '.join(FORMATS)}) or video") from None

    @contextmanager
    def _blame(self, label: str) -> Iterator[None]:
        try:
            yield
        except (CancelledError, MemoryError):
            raise
        except Image.DecompressionBombError:
            limit = f"{self._most_pixels:,} pixels"
            raise InputError(f"{label} is too large; the limit is {limit}") from None
        except Exception as error:  # decoders raise almost anything for a damaged file
            if getattr(error, "errno", None) in FULL_DISK:
                raise
            raise InputError(f"{label} cannot be read: {error}") from None


def check_cancelled(cancelled: Cancelled) -> None:
    if cancelled and cancelled.is_set():
        raise CancelledError
