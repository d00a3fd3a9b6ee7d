"""The one way in for media: files are measured and checked against the limits, then decoded."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, TypeVar

import av
from blake3 import blake3
from PIL import Image, UnidentifiedImageError

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.errors import InputError
from merge3d.media.headers import FORMATS
from merge3d.media.images import Make, Picture
from merge3d.media.limits import Limits
from merge3d.media.video import Video
from merge3d.meter import Report, ignore
from merge3d.scene import Frame

T = TypeVar("T")
MAX_THREADS = 8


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


Source = File | Sequence[Frame]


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
        self._report, self._threads = report, min(cores or os.cpu_count() or 1, MAX_THREADS)
        # One reader's threads are shared by all requests, which bounds the full-size images in
        # memory. A request uses at most half of them, so a long one leaves room for others.
        self._slots = threading.Semaphore(2 * self._threads)

    def read(
        self, sources: Sequence[Source], cancelled: threading.Event | None = None
    ) -> list[list[Frame]]:
        """The frames of each source. Setting `cancelled` abandons the work."""
        check = partial(_check, cancelled)
        self.check_count(len(sources))
        items: list[list[Frame] | Measured] = []
        for number, source in enumerate(sources, 1):
            if not isinstance(source, File):
                items.append(list(source))
            elif (known := self.cache.get(key := (_digest(source), source.moving))) is not None:
                self._report("decode_cache_hits", len(known))
                items.append(known)
            else:
                label = f"frame {number} of {len(sources)}"
                items.append(self._measure(source, label, key, check))
            self.check_count(sum(map(len, items)))
        pending = [item.media for item in items if isinstance(item, Measured)]
        pixels = sum(len(media) * media.pixels for media in pending)
        if pixels > self.limits.max_request_pixels:
            raise InputError(
                f"the frames hold {pixels:,} pixels together; "
                f"the limit is {self.limits.max_request_pixels:,}"
            )
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(partial(self._frames, check=check), items))

    def check_count(self, frames: int) -> None:
        if frames > self.limits.max_frames:
            raise InputError(
                f"the request has {frames} frames or more; the limit is {self.limits.max_frames}"
            )

    def _measure(
        self, file: File, label: str, key: tuple[bytes, bool], check: Callable[[], None]
    ) -> Measured:
        label += f" ({file.name:.100})" if file.name else ""
        with self._blame(label):
            if not file.content.seek(0, io.SEEK_END):
                raise InputError("the file is empty")
            media = self._open(file, check)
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

    def _frames(self, item: list[Frame] | Measured, check: Callable[[], None]) -> list[Frame]:
        if not isinstance(item, Measured):
            return item
        frames = self._decode(item, lambda image, _: self.layout.prepare(image), check)
        self.cache.put(item.key, frames, sum(frame.nbytes for frame in frames))
        return frames

    def _decode(self, item: Measured, make: Make[T], check: Callable[[], None]) -> list[T]:
        start = 0.0

        def timed(image: Image.Image, seconds: float | None) -> T:
            nonlocal start
            self._report("decode", (decoded := time.perf_counter()) - start)
            made = make(image, seconds)
            self._report("preprocess", (start := time.perf_counter()) - decoded)
            return made

        with self._slots, self._blame(item.label):
            check()
            start = time.perf_counter()
            made = item.media.decode(timed, check)
        self._report("frames_decoded", len(made))
        return made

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


def _digest(file: File) -> bytes:
    file.content.seek(0)
    digest = blake3()
    while chunk := file.content.read(io.DEFAULT_BUFFER_SIZE * 128):
        digest.update(chunk)
    return digest.digest()
