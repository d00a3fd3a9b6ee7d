"""Sent files to stored frames, and either to frames at the model's size."""

import io
from collections.abc import Sequence
from copy import copy
from itertools import chain
from typing import IO, NamedTuple, TypeVar

import numpy as np

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.capture.sent import SentFile
from merge3d.capture.stored import DIGEST_BYTES, StoredFrame
from merge3d.capture.storing import Spool, digest, stored_frame, with_depth
from merge3d.errors import InputError
from merge3d.media.decoder import Cancelled, Decoder, check_cancelled
from merge3d.media.files import label
from merge3d.media.images import Decoded, Make, Picture
from merge3d.media.limits import Limits, check_frames
from merge3d.media.video import Video
from merge3d.meter import Report, ignore
from merge3d.scene import Frame

T = TypeVar("T")
VIDEO_BYTES = 2**22  # what a long video counts beside its pictures: summaries, and an open file
Files = Sequence[SentFile[IO[bytes]]]


class OpenFile(NamedTuple):
    sent: SentFile[IO[bytes]]
    label: str
    digest: bytes
    media: Picture | Video | list[Frame]  # or its frames, if they are known


class Reader:
    """Frames at the model's size are remembered by their file's content."""

    def __init__(
        self,
        layout: Layout,
        limits: Limits,
        cache_bytes: int,
        report: Report = ignore,
        cores: int | None = None,
    ) -> None:
        self.layout, self.limits, self._report = layout, limits, report
        self.decoder = Decoder(limits, report, cores)
        self.cache: ByteCache[list[Frame]] = ByteCache(cache_bytes)
        self._clouds: ByteCache[np.ndarray] = ByteCache(cache_bytes // 8)
        self._videos: ByteCache[list[StoredFrame]] = ByteCache(cache_bytes // 2)  # long ones

    def to_store(
        self, files: Files, cancelled: Cancelled = None, prepare: bool = True
    ) -> list[StoredFrame]:
        """Each file is decoded, and checked with its depth image and camera."""
        opened = self.open(files, cancelled, long=True, reuse=False)
        all_shown = prepare and sum(len(file.media) for file in opened) <= self.limits.max_frames
        return list(chain(*self.read_stored(opened, all_shown, cancelled)))

    def decode(self, frame: StoredFrame, make: Make[T], cancelled: Cancelled = None) -> T:
        name = label(0, [frame.source])
        media = self.decoder.open(io.BytesIO(frame.picture()), name, False, cancelled)
        return self.decoder.decode(media, name, make, cancelled)[0]

    def open(self, files: Files, cancelled: Cancelled, long: bool, reuse: bool) -> list[OpenFile]:
        """Only headers are read, so the limits hold before the memory is spent."""
        most = self.limits.most_frames
        check_frames(len(files), most)
        names = [file.name for file in files]
        opened, frames, pixels = [], 0, 0
        for index, file in enumerate(files):
            check_cancelled(cancelled)
            name, key = label(index, names), digest(file.picture)
            known = self.cache.get((key, file.moving)) if reuse else None
            if known and long and self.limits.count_if_long(most, known[-1].time or 0, 1):
                known = None  # they are too few of a video that may be long
            media = known or self.decoder.open(file.picture, name, file.moving, cancelled, long)
            opened.append(OpenFile(file, name, key, media))
            frames += len(media)
            check_frames(frames, most)
            if not isinstance(media, list):
                pixels += len(media) * media.pixels
        self.limits.check_pixels(pixels, frames)
        return opened

    def read_whole(self, file: OpenFile, cancelled: Cancelled) -> list[Frame]:
        def prepare(seen: Decoded) -> Frame:
            frame = self.layout.prepare(seen.image, seen.size)
            frame.time = seen.time
            return frame

        if isinstance(file.media, list):
            self._report("decode_cache_hits", len(file.media))
            return file.media
        frames = self.decoder.decode(file.media, file.label, prepare, cancelled)
        self._remember(file.digest, file.sent.moving, frames)
        return frames

    def read_stored(
        self, files: list[OpenFile], all_shown: bool, cancelled: Cancelled
    ) -> list[list[StoredFrame]]:
        """Frames that will all be shown are brought to the model's size on the way."""

        def read(file: OpenFile) -> list[StoredFrame]:
            def make(seen: Decoded) -> StoredFrame:
                frame = stored_frame(file.sent, file.digest, seen, spool)
                if all_shown and not self.cache.get((frame.key, False)):
                    self._remember(frame.key, False, [self.layout.prepare(seen.image, seen.size)])
                return frame

            assert not isinstance(file.media, list)
            key = file.digest, file.sent.name
            is_long = len(file.media) > self.limits.max_frames
            frames = self._videos.get(key) if is_long else None
            if not frames:
                spool = Spool() if is_long else None
                frames = self.decoder.decode(file.media, file.label, make, cancelled)
                if spool:
                    self._videos.put(key, frames, spool.nbytes + VIDEO_BYTES)
            if len(frames) > 1 and file.sent.time is not None:
                raise InputError(f"times go with images, and {file.label} is a video")
            if not (file.sent.depth and file.sent.camera):
                return frames
            try:
                if len(frames) > 1:
                    raise InputError("depth goes with images, not with a video")
                return [with_depth(frames[0], file.sent.depth, file.sent.camera, file.media.turn)]
            except Exception as error:  # decoders raise almost anything for a damaged file
                raise InputError(f"the depth of {file.label} cannot be read: {error}") from None

        return self.decoder.map(read, files)

    def at_model_size(
        self, frames: dict[int, StoredFrame], cancelled: Cancelled
    ) -> dict[int, Frame]:
        """Each with its time, and its place in the world."""

        def load(stored: StoredFrame) -> Frame:
            def prepare(seen: Decoded) -> Frame:
                return self.layout.prepare(seen.image, stored.size)

            key = stored.key[:DIGEST_BYTES]
            known = self.cache.get((key, False))
            if not known:
                known = [self.decode(stored, prepare, cancelled)]
                self._remember(key, False, known)
            frame = copy(known[0])
            frame.time = stored.time
            frame.cloud = self._cloud(stored) if stored.voxels else None
            return frame

        return dict(zip(frames, self.decoder.map(load, frames.values()), strict=True))

    def _cloud(self, frame: StoredFrame) -> np.ndarray:
        key = frame.key, repr(frame.camera)
        cloud = self._clouds.get(key)
        if cloud is None:
            cloud = frame.read_depth().cloud()
            self._clouds.put(key, cloud, cloud.nbytes)
        return cloud

    def _remember(self, key: bytes, moving: bool, frames: list[Frame]) -> None:
        self.cache.put((key, moving), frames, sum(frame.nbytes for frame in frames))
