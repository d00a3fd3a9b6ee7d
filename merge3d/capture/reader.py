"""Sent files to stored frames, and either to frames at the model's size."""

import io
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import IO, NamedTuple, TypeVar

import numpy as np

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.capture.cameras import Camera
from merge3d.capture.gravity import set_upright
from merge3d.capture.keyframes import thumbnail_of
from merge3d.capture.sent import SentFile
from merge3d.capture.stored import StoredFrame
from merge3d.capture.storing import Spool, digest, stored_frame, with_camera, with_depth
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
        self.layout, self.limits, self.report = layout, limits, report
        self.decoder = Decoder(limits, report, cores)
        self.cache: ByteCache[list[Frame]] = ByteCache(cache_bytes)
        self._clouds: ByteCache[np.ndarray] = ByteCache(cache_bytes // 8)
        self._videos: ByteCache[list[StoredFrame]] = ByteCache(cache_bytes // 2)  # long ones

    def to_store(
        self,
        files: Files,
        cancelled: Cancelled = None,
        prepare: bool = True,
        after: Camera | None = None,
    ) -> list[StoredFrame]:
        """Each file is decoded with its depth image. `after` is the scene's last camera so far."""
        opened = self.open(files, cancelled, long=True, reuse=False, after=after)
        all_shown = prepare and sum(len(file.media) for file in opened) <= self.limits.max_frames
        return list(chain(*self.read_stored(opened, all_shown, cancelled)))

    def with_cameras(
        self, frames: Sequence[StoredFrame], cameras: Sequence[Camera], cancelled: Cancelled
    ) -> list[StoredFrame]:
        """Frames that are stored already, under new cameras."""

        def place(pair: tuple[StoredFrame, Camera | None]) -> StoredFrame:
            frame, camera = pair
            assert camera
            check_cancelled(cancelled)
            if camera.up and camera.turn != frame.turn:
                name, content = label(0, [frame.source]), io.BytesIO(frame.picture())
                media = self.decoder.open(content, name, False, cancelled, turn=camera.turn)
                (seen,) = self.decoder.decode(media, name, lambda seen: seen, cancelled)
                if media.turn == camera.turn:  # or EXIF says otherwise
                    frame = replace(frame, size=seen.size, thumbnail=thumbnail_of(seen.image))
                    return with_camera(frame, camera)
            return with_camera(frame, camera._replace(turn=frame.turn))

        return self.decoder.map(place, zip(frames, set_upright(cameras, None), strict=True))

    def decode(self, frame: StoredFrame, make: Make[T], cancelled: Cancelled = None) -> T:
        name = label(0, [frame.source])
        content = io.BytesIO(frame.picture())
        media = self.decoder.open(content, name, False, cancelled, turn=frame.turn)
        return self.decoder.decode(media, name, make, cancelled)[0]

    def open(
        self,
        files: Files,
        cancelled: Cancelled,
        long: bool,
        reuse: bool,
        after: Camera | None = None,
        packed: bool = False,
    ) -> list[OpenFile]:
        """Only headers are read, so the limits hold before the memory is spent.

        With `reuse`, a file gives its frames if they are known, unless it is to be `packed`.
        """
        most = self.limits.most_frames
        check_frames(len(files), most)
        names = [file.name for file in files]
        opened, frames, pixels = [], 0, 0
        cameras = set_upright([file.camera for file in files], after)
        for index, (file, camera) in enumerate(zip(files, cameras, strict=True)):
            check_cancelled(cancelled)
            file, turn = replace(file, camera=camera), camera.turn if camera else 1
            name, key = label(index, names), digest(file.picture)
            known = self.cache.get((key, file.moving)) if reuse and not camera else None
            if known and long and self.limits.count_if_long(most, known[-1].time or 0, 1):
                known = None  # they are too few of a video that may be long
            if known and packed and len(known) > 1:
                known = None
            content = file.picture
            media = known or self.decoder.open(content, name, file.moving, cancelled, long, turn)
            if packed and isinstance(media, Video) and len(media) <= self.decoder.video_frames:
                media.resample(self.layout.video_sample)
            opened.append(OpenFile(file, name, key, media))
            frames += len(media)
            check_frames(frames, most)
            if not isinstance(media, list):
                pixels += len(media) * media.pixels
        self.limits.check_pixels(pixels, frames)
        return opened

    def read_whole(
        self, file: OpenFile, cancelled: Cancelled, ready: Callable[[Frame], None] | None = None
    ) -> list[Frame]:
        """Each frame that is decoded goes to `ready` at once."""

        def prepare(seen: Decoded) -> Frame:
            frame = self.layout.prepare(seen.image, seen.size)
            frame.time = seen.time
            if ready:
                ready(frame)
            return frame

        if isinstance(file.media, list):
            self.report("decode_cache_hits", len(file.media))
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
                if camera := file.sent.camera:
                    assert not isinstance(file.media, list)
                    frame = replace(frame, camera=camera._replace(turn=file.media.turn))
                key = frame.view_key
                if all_shown and not self.cache.get((key, False)):
                    self._remember(key, False, [self.layout.prepare(seen.image, seen.size)])
                return frame

            assert not isinstance(file.media, list)
            if len(file.media) > 1 and file.sent.camera:
                raise InputError(f"depth and cameras go with images, and {file.label} is a video")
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
                return [with_depth(frames[0], file.sent.depth, file.sent.camera.turn > 4)]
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

            key = stored.view_key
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
