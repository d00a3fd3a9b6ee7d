"""The one way in for media: files are measured and checked against the limits, then decoded."""

import io
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import av
from blake3 import blake3
from PIL import Image, UnidentifiedImageError

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.errors import InputError
from merge3d.media.images import FORMATS, open_image, to_rgb
from merge3d.media.limits import Limits
from merge3d.media.video import Video
from merge3d.meter import Report, ignore
from merge3d.scene import Frame

Source = IO[bytes] | Sequence[Frame]
"""An image or video file, or frames that were read before."""

MAX_THREADS = 8


@dataclass(frozen=True)
class _Pending:
    """A file that has been measured and still needs decoding."""

    name: str
    key: bytes
    media: Image.Image | Video
    frames: int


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
        self.cache: ByteCache[list[Frame]] = ByteCache(cache_bytes)
        self._report, self._threads = report, min(cores or os.cpu_count() or 1, MAX_THREADS)
        # One reader's threads are shared by all requests, which bounds the full-size images in
        # memory. A request uses at most half of them, so a long one leaves room for others.
        self._slots = threading.Semaphore(2 * self._threads)

    def read(
        self, sources: Sequence[Source], cancelled: threading.Event | None = None
    ) -> list[list[Frame]]:
        """The frames of each source. Setting `cancelled` abandons the work."""
        cancelled = cancelled or threading.Event()
        self.check_count(len(sources))
        items: list[list[Frame] | _Pending] = []
        count = pixels = 0
        for number, source in enumerate(sources, 1):
            item = self._measure(source, f"frame {number} of {len(sources)}")
            items.append(item)
            if isinstance(item, _Pending):
                count += item.frames
                pixels += item.frames * item.media.size[0] * item.media.size[1]
            else:
                count += len(item)
            self.check_count(count)
        if pixels > self.limits.max_request_pixels:
            raise InputError(
                f"the frames hold {pixels:,} pixels together; "
                f"the limit is {self.limits.max_request_pixels:,}"
            )
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(lambda item: self._decode(item, cancelled), items))

    def check_count(self, frames: int) -> None:
        if frames > self.limits.max_frames:
            raise InputError(
                f"the request has {frames} frames or more; the limit is {self.limits.max_frames}"
            )

    def _measure(self, source: Source, name: str) -> list[Frame] | _Pending:
        if isinstance(source, Sequence):
            return list(source)
        key = _digest(source)
        if (known := self.cache.get(key)) is not None:
            self._report("decode_cache_hits", len(known))
            return known
        with self._blame(name):
            if source.tell() == 0:
                raise InputError("the file is empty")
            media = self._open(source)
            width, height = media.size
            if width * height > self.limits.max_frame_pixels:
                raise Image.DecompressionBombError
        return _Pending(name, key, media, len(media) if isinstance(media, Video) else 1)

    def _open(self, file: IO[bytes]) -> Image.Image | Video:
        """The content decides what a file is, whatever its name or MIME type says."""
        try:
            return open_image(file)
        except UnidentifiedImageError:
            count = min(self.limits.video_frames, self.limits.max_frames)
        try:
            return Video(file, count, self.limits.max_frame_pixels)
        except av.FFmpegError:
            raise InputError(
                f"it is not a whole image ({', '.join(FORMATS)}) "
                "or video (MP4, MOV, WebM, MKV, AVI)"
            ) from None

    def _decode(self, item: list[Frame] | _Pending, cancelled: threading.Event) -> list[Frame]:
        if not isinstance(item, _Pending):
            return item

        def check() -> None:
            if cancelled.is_set():
                raise CancelledError

        frames = []
        with self._slots, self._blame(item.name):
            check()
            media = item.media
            images = media.frames(check) if isinstance(media, Video) else _only(media)
            start = time.perf_counter()
            for image in images:
                self._report("decode", (decoded := time.perf_counter()) - start)
                frames.append(self.layout.prepare(image))
                self._report("preprocess", (start := time.perf_counter()) - decoded)
        self._report("frames_decoded", len(frames))
        self.cache.put(item.key, frames, sum(frame.nbytes for frame in frames))
        return frames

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


def _only(image: Image.Image) -> Iterator[Image.Image]:
    try:
        yield to_rgb(image)
    finally:
        image.close()  # frees the full-size pixels now, not when the request ends


def _digest(file: IO[bytes]) -> bytes:
    """Hash the content, which leaves the file at its end."""
    file.seek(0)
    digest = blake3()
    while chunk := file.read(io.DEFAULT_BUFFER_SIZE * 128):
        digest.update(chunk)
    return digest.digest()
