"""Sent files and stored scenes to the scene that a model sees. Every interface uses this."""

import io
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, NamedTuple, TypeVar

import numpy as np

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive
from merge3d.capture.keyframes import choose, shown_count
from merge3d.capture.sent import SentFile
from merge3d.capture.stored import DIGEST_BYTES, StoredFrame
from merge3d.capture.storing import digest, stored_frame, with_depth
from merge3d.errors import InputError
from merge3d.media.decoder import Cancelled, Decoder, check_cancelled
from merge3d.media.files import label
from merge3d.media.images import Decoded, Make, Picture
from merge3d.media.limits import Limits, check_frames
from merge3d.media.video import Video
from merge3d.meter import Report, ignore
from merge3d.options import Options
from merge3d.scene import Frame, Scene

T = TypeVar("T")
Files = Sequence[SentFile[IO[bytes]]]
Medium = Archive | Files
"""What one place in a prompt stands for."""


@dataclass(frozen=True)
class Loaded:
    scene: Scene  # its `keyframes` count through all the media
    counts: list[int]  # how many of its frames each medium gave
    times: list[float | None]  # each one's seconds into a video
    sent: int  # frames in all the media, shown or not


class _OpenFile(NamedTuple):
    sent: SentFile[IO[bytes]]
    label: str
    digest: bytes
    media: Picture | Video | list[Frame]  # or its frames, if they are known


class Loader:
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
        self._chosen: ByteCache[list[int]] = ByteCache(2**20)

    def load(
        self, media: Sequence[Medium], options: Options, listed: bool, cancelled: Cancelled = None
    ) -> Loaded:
        """The one rule: a capture shows its keyframes, which are all of its frames if they fit.

        Each stored scene is a capture, and so are all the sent files together. But text may refer
        to files that are `listed` one by one. Those all stay, unless `keyframes` asks for fewer
        and no stored scene stands beside them.
        """
        stored = {
            place: self.keyframes(medium, options.keyframes)
            for place, medium in enumerate(media)
            if isinstance(medium, Archive)
        }
        from_store = sum(len(chosen) for _, chosen in stored.values())
        check_frames(from_store, self.limits.max_frames)
        files = [file for medium in media if not isinstance(medium, Archive) for file in medium]
        is_capture = not listed or bool(options.keyframes and not stored)
        by_file = self._read(files, is_capture, options.keyframes, cancelled)
        check_frames(from_store + sum(map(bool, chain(*by_file))), self.limits.max_frames)

        shown: dict[int, Frame] = {}
        counts, sent = [], 0
        for place, medium in enumerate(media):
            if isinstance(medium, Archive):
                length, chosen = stored[place]
                frames = self._at_model_size(chosen, cancelled)
            else:
                own = list(chain(*by_file[: len(medium)]))
                del by_file[: len(medium)]
                length = len(own)
                frames = {index: frame for index, frame in enumerate(own) if frame}
            shown |= {sent + index: frame for index, frame in frames.items()}
            counts.append(len(frames))
            sent += length
        scene = self.layout.scene(list(shown.values()), options.fit)
        times = [frame.time for frame in shown.values()]
        return Loaded(replace(scene, keyframes=tuple(shown)), counts, times, sent)

    def keyframes(self, archive: Archive, asked: int | None) -> tuple[int, dict[int, StoredFrame]]:
        """How many frames a stored scene has, and those that the model sees, by their index."""
        with archive.transaction():
            header = archive.header()
            count = shown_count(header.frames, asked, self.limits.max_frames)
            if chosen := self._chosen.get((header, count)):
                return header.frames, archive.frames(chosen)
            frames = archive.frames()
        chosen = choose(list(frames.values()), count)
        self._chosen.put((header, count), chosen, 256 + 32 * count)
        return header.frames, {index: frames[index] for index in chosen}

    def to_store(self, files: Files, cancelled: Cancelled = None) -> list[StoredFrame]:
        """Each file is decoded, and checked with its depth image and camera."""
        opened = self._open(files, self.limits.most_frames, cancelled, reuse=False)
        all_shown = sum(len(file.media) for file in opened) <= self.limits.max_frames
        return list(chain(*self._to_store(opened, all_shown, cancelled)))

    def decode(self, frame: StoredFrame, make: Make[T], cancelled: Cancelled = None) -> T:
        name = label(0, [frame.source])
        media = self.decoder.open(io.BytesIO(frame.picture()), name, False, cancelled)
        return self.decoder.decode(media, name, make, cancelled)[0]

    def _read(
        self, files: Files, is_capture: bool, asked: int | None, cancelled: Cancelled
    ) -> list[Sequence[Frame | None]]:
        """Each file's frames, with None for those that the model does not see."""
        most = self.limits.most_frames if is_capture else self.limits.max_frames
        opened = self._open(files, most, cancelled, reuse=True)
        total = sum(len(file.media) for file in opened)
        count = shown_count(total, asked, self.limits.max_frames) if is_capture else total
        if count == total and not any(file.depth for file in files):  # there is nothing to choose
            return self.decoder.map(lambda file: self._read_whole(file, cancelled), opened)
        if any(isinstance(file.media, list) for file in opened):
            opened = self._open(files, most, cancelled, reuse=False)
        by_file = self._to_store(opened, count == total, cancelled)
        every = list(chain(*by_file))
        chosen = {index: every[index] for index in choose(every, count)}
        frames = map(self._at_model_size(chosen, cancelled).get, range(total))
        return [[next(frames) for _ in own] for own in by_file]

    def _open(self, files: Files, most: int, cancelled: Cancelled, reuse: bool) -> list[_OpenFile]:
        """Only headers are read, so the limits hold before the memory is spent."""
        check_frames(len(files), most)
        names = [file.name for file in files]
        opened, frames, pixels = [], 0, 0
        for index, file in enumerate(files):
            check_cancelled(cancelled)
            name, key = label(index, names), digest(file.picture)
            known = self.cache.get((key, file.moving)) if reuse else None
            media = known or self.decoder.open(file.picture, name, file.moving, cancelled)
            opened.append(_OpenFile(file, name, key, media))
            frames += len(media)
            check_frames(frames, most)
            if not isinstance(media, list):
                pixels += len(media) * media.pixels
        self.limits.check_pixels(pixels, frames)
        return opened

    def _read_whole(self, file: _OpenFile, cancelled: Cancelled) -> list[Frame]:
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

    def _to_store(
        self, files: list[_OpenFile], all_shown: bool, cancelled: Cancelled
    ) -> list[list[StoredFrame]]:
        """Frames that will all be shown are brought to the model's size on the way."""

        def read(file: _OpenFile) -> list[StoredFrame]:
            def make(seen: Decoded) -> StoredFrame:
                frame = stored_frame(file.sent, file.digest, seen)
                if all_shown and not self.cache.get((frame.key, False)):
                    self._remember(frame.key, False, [self.layout.prepare(seen.image, seen.size)])
                return frame

            assert not isinstance(file.media, list)
            frames = self.decoder.decode(file.media, file.label, make, cancelled)
            if not (file.sent.depth and file.sent.camera):
                return frames
            try:
                if len(frames) > 1:
                    raise InputError("depth goes with images, not with a video")
                return [with_depth(frames[0], file.sent.depth, file.sent.camera, file.media.turn)]
            except Exception as error:  # decoders raise almost anything for a damaged file
                raise InputError(f"the depth of {file.label} cannot be read: {error}") from None

        return self.decoder.map(read, files)

    def _at_model_size(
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
