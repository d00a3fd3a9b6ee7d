"""The one way in for media: files are measured and checked against the limits, then decoded."""

import io
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TypeVar

import av
import numpy as np
from blake3 import blake3
from PIL import Image, UnidentifiedImageError

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.capture.cameras import label
from merge3d.errors import InputError
from merge3d.media.headers import FORMATS
from merge3d.media.images import Decoded, Make, Picture
from merge3d.media.limits import Limits
from merge3d.media.video import Video
from merge3d.meter import Report, ignore
from merge3d.scene import Frame

T = TypeVar("T")
U = TypeVar("U")
MAX_THREADS = 16
LONG_CAPTURE_PIXELS = 3_000_000  # what each frame beyond `max_frames` adds to a request's limit


@dataclass(frozen=True)
class File:
    content: IO[bytes]
    name: str = ""
    moving: bool = False  # sent as a video, so an animation gives more than its first frame


@dataclass(frozen=True)
class Measured:
    """A file that is within the limits, and still needs decoding."""

    label: str
    key: tuple[bytes, bool]
    media: Picture | Video

    def __len__(self) -> int:
        return len(self.media)


class Reader:
    """Turns files into frames at a backbone's size, and remembers them by content."""

    def __init__(
        self,
        layout: Layout,
        limits: Limits,
        cache_bytes: int,
        report: Report = ignore,
        cores: int | None = None,
    ) -> None:
        self.layout, self.limits = layout, limits
        self.video_frames = min(limits.video_frames, limits.max_frames)
        self.cache: ByteCache[list[Frame]] = ByteCache(cache_bytes)
        self.clouds: ByteCache[np.ndarray] = ByteCache(cache_bytes // 8)
        self._report, self._threads = report, min(cores or os.cpu_count() or 1, MAX_THREADS)
        # One reader's threads are shared by all requests, which bounds the full-size images in
        # memory. A request uses at most half of them, so a long one leaves room for others.
        self._slots = threading.Semaphore(2 * self._threads)

    def read(
        self, files: Sequence[File], cancelled: threading.Event | None = None
    ) -> list[list[Frame]]:
        """The frames of each file, all for the model. Setting `cancelled` abandons the work."""

        def prepare(seen: Decoded) -> Frame:
            frame = self.layout.prepare(seen.image, seen.size)
            frame.time = seen.time
            return frame

        def frames(item: list[Frame] | Measured) -> list[Frame]:
            if not isinstance(item, Measured):
                self._report("decode_cache_hits", len(item))
                return item
            made = self.decode(item, prepare, cancelled)
            self.remember(item.key, made)
            return made

        items = self._items(files, cancelled, self.limits.max_frames, self.cache.get)
        return self.map(frames, items)

    def measure(self, files: Sequence[File], cancelled: threading.Event | None) -> list[Measured]:
        """Files that may be many more than the model will see."""
        return self._items(files, cancelled, self.limits.most_frames, lambda key: None)

    def map(self, work: Callable[[U], T], items: Iterable[U]) -> list[T]:
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(work, items))

    def remember(self, key: Hashable, frames: list[Frame]) -> None:
        self.cache.put(key, frames, sum(frame.nbytes for frame in frames))

    def decode(self, item: Measured, make: Make[T], cancelled: threading.Event | None) -> list[T]:
        start = 0.0

        def timed(seen: Decoded) -> T:
            nonlocal start
            self._report("decode", (decoded := time.perf_counter()) - start)
            made = make(seen)
            self._report("preprocess", (start := time.perf_counter()) - decoded)
            return made

        with self._slots, self._blame(item.label):
            _check(cancelled)
            start = time.perf_counter()
            made = item.media.decode(timed, partial(_check, cancelled))
        self._report("frames_decoded", len(made))
        return made

    def _items(
        self,
        files: Sequence[File],
        cancelled: threading.Event | None,
        most: int,
        known: Callable[[Hashable], Any],
    ) -> list[Any]:
        """Each file measured, unless its frames are `known`."""
        check_frames(len(files), most)
        items, names, count = [], [file.name for file in files], 0
        for index, file in enumerate(files):
            _check(cancelled)
            key = digest(file.content), file.moving
            items.append(known(key) or self._measure(file, label(index, names), key, cancelled))
            check_frames(count := count + len(items[-1]), most)
        pixels = sum(len(item) * item.media.pixels for item in items if isinstance(item, Measured))
        limit = self.limits.max_request_pixels
        limit += max(0, count - self.limits.max_frames) * LONG_CAPTURE_PIXELS
        if pixels > limit:
            raise InputError(f"the frames hold {pixels:,} pixels together; the limit is {limit:,}")
        return items

    def _measure(
        self, file: File, label: str, key: tuple[bytes, bool], cancelled: threading.Event | None
    ) -> Measured:
        with self._blame(label):
            if not file.content.seek(0, io.SEEK_END):
                raise InputError("the file is empty")
            media = self._open(file, partial(_check, cancelled))
            if media.pixels > self.limits.max_frame_pixels:
                raise Image.DecompressionBombError
        return Measured(label, key, media)

    def _open(self, file: File, check: Callable[[], None]) -> Picture | Video:
        """The content decides what a file is, whatever its name or MIME type says."""
        count = self.video_frames
        video = partial(Video, file.content, count, self.limits.max_frame_pixels, check)
        with suppress(UnidentifiedImageError, SyntaxError):
            picture = Picture(file.content, count if file.moving else 1)
            return video(jpegs=True) if file.moving and picture.is_stream() else picture
        try:
            return video()
        except av.FFmpegError:
            raise InputError(f"it is not a whole image ({', '.join(FORMATS)}) or video") from None

    @contextmanager
    def _blame(self, name: str) -> Iterator[None]:
        try:
            yield
        except (CancelledError, MemoryError):
            raise
        except Image.DecompressionBombError:
            limit = self.limits.max_frame_pixels
            raise InputError(f"{name} is too large; the limit is {limit:,} pixels") from None
        except Exception as error:  # decoders raise almost anything for a damaged file
            raise InputError(f"{name} cannot be read: {error}") from None


def _check(cancelled: threading.Event | None) -> None:
    if cancelled and cancelled.is_set():
        raise CancelledError


def check_frames(count: int, most: int) -> None:
    if count > most:
        raise InputError(f"the request has {count} frames or more; the limit is {most}")


def digest(file: IO[bytes]) -> bytes:
    file.seek(0)
    hasher = blake3()
    while chunk := file.read(2**20):
        hasher.update(chunk)
    return hasher.digest()
