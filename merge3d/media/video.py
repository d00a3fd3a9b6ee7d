"""A video file to evenly spaced, upright frames, decoding as little of it as possible."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from merge3d.errors import InputError
from merge3d.media.files import evenly_spaced

# Playlist formats would have FFmpeg open other files and URLs.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}


class Video:
    """A clip whose packets have been listed, but not decoded."""

    def __init__(self, file: IO[bytes], count: int, max_pixels: int) -> None:
        self._file = file
        self._codec_options = {"max_pixels": str(max_pixels)}  # a stream can change size midway
        with self._open() as container:
            if not container.streams.video:
                raise InputError("it has no video track")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise InputError("its video codec is not supported")
            self.size = stream.width, stream.height
            times, self._keyframes = _list_packets(container, stream)
        self._wanted = _sample(times, count)

    def __len__(self) -> int:
        return len(self._wanted)

    def frames(self, check: Callable[[], None]) -> Iterator[Image.Image]:
        """The sampled frames. `check` runs before each packet, and raises to give up."""
        with self._open() as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            stream.codec_context.options = dict(self._codec_options)
            decoded, position = self._decode(container, check), self._keyframes[0]
            for time in self._wanted:
                keyframe = self._keyframes[max(bisect_right(self._keyframes, time) - 1, 0)]
                if keyframe > position:
                    container.seek(keyframe, stream=stream)
                    decoded = self._decode(container, check)
                frame = next((f for f in decoded if f.pts is None or f.pts >= time), None)
                if frame is None or frame.is_corrupt:
                    raise InputError("the video is damaged")
                position = time
                yield frame.to_image().rotate(frame.rotation, expand=True)

    def _open(self) -> InputContainer:
        self._file.seek(0)
        return av.open(self._file, "r", container_options=_CONTAINERS, metadata_errors="replace")

    def _decode(
        self, container: InputContainer, check: Callable[[], None]
    ) -> Iterator[av.VideoFrame]:
        stream, wanted = container.streams.video[0], set(self._wanted)
        for packet in container.demux(stream):
            check()
            # A frame that is neither sampled nor referred to need not be decoded.
            skip = packet.pts is not None and packet.pts not in wanted
            stream.codec_context.skip_frame = "NONREF" if skip else "DEFAULT"
            yield from stream.decode(packet)


def _list_packets(container: InputContainer, stream: av.VideoStream) -> tuple[list[int], list[int]]:
    """The times of the frames that a player shows, and of the keyframes."""
    times, keyframes, end, damaged = [], [], 0.0, False
    for packet in container.demux():
        time = packet.dts if packet.pts is None else packet.pts
        if time is None or packet.time_base is None:
            continue
        end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            damaged |= packet.is_corrupt
            if packet.is_keyframe:
                keyframes.append(time)
            if not packet.is_discard:  # a clip trimmed without re-encoding hides its lead-in
                times.append(time)
    if not times or not keyframes:
        raise InputError("the video has no frames")
    if damaged or end < 0.9 * (container.duration or 0) / av.time_base - 0.1:
        raise InputError("the video is truncated")
    return sorted(set(times)), sorted(keyframes)


def _sample(times: list[int], count: int) -> list[int]:
    """Evenly by index at a steady frame rate, as VG-LLM samples; otherwise evenly in time."""
    gaps = np.diff(times)
    if len(times) <= count or gaps.max() <= 2 * gaps.min():
        return evenly_spaced(times, count)
    index = np.searchsorted(times, np.linspace(times[0], times[-1], count), side="right") - 1
    return [times[i] for i in np.unique(index)]
