"""A video file to evenly spaced frames as a player shows them, decoding as little as possible."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, TypeVar

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image, ImageOps

from merge3d.errors import InputError
from merge3d.media.colour import to_srgb
from merge3d.media.files import evenly_spaced
from merge3d.media.images import Decoded, Make
from merge3d.media.packets import list_packets

T = TypeVar("T")
LONG_SIDE = 2048  # a larger frame is reduced as it leaves the decoder
# Playlist formats would have FFmpeg open other files and URLs. The last two read stills whose
# metadata is too damaged for Pillow.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,asf,flv,live_flv,ogg,mxf,nut,dv,rm,wtv,dhav,ivf,obu,av1,apv,"
    "h263,h264,hevc,vvc,m4v,mpegvideo,vc1,mpjpeg,yuv4mpegpipe,jpeg_pipe,png_pipe"
)


class _MisledError(Exception):
    """The frames that come out are not those that the packets promised."""


class Video:
    """A clip whose packets have been listed, but not decoded."""

    def __init__(
        self,
        file: IO[bytes],
        count: int,
        max_pixels: int,
        check: Callable[[], None],
        jpegs: bool = False,
        count_if_long: Callable[[int, float, int], int] | None = None,
    ) -> None:
        """`count_if_long` takes its frames, its seconds and a frame's pixels, and may give 0."""
        # Left to itself, FFmpeg would take any file with a JPEG inside for Motion JPEG.
        self._file, self._format = file, "mjpeg" if jpegs else None
        self._limit = {"max_pixels": str(max_pixels)}  # a stream can change size midway
        with self._open() as (container, stream):
            self.pixels, self.turn = _pixels(stream), 1
            self._packets = packets = list_packets(container, stream, file, check)
            # PyAV 18 frees side data twice if it has a name, as a PNG's colour profile does.
            self._has_notes = "png" not in stream.codec_context.name
            self._aspect = min(max(float(stream.sample_aspect_ratio or 1), 1 / 8), 8)
            self._period = 1 / float(stream.guessed_rate or 25)
            stamps = [packet.time for packet in packets if packet.time is not None]
            timed = len(set(stamps)) == len(packets)
            self._times = stamps if timed else range(len(packets))
            self._tick = float(stream.time_base or 0) if timed else self._period
        if not packets:
            raise InputError("the video has no frames")
        first = next((index for index, packet in enumerate(packets) if packet.key), 0)
        shown = [self._times[i] for i in range(first, len(packets)) if not packets[i].hidden]
        shown = sorted(time for time in shown if time >= self._times[first])
        span = (shown[-1] - shown[0]) * self._tick if shown else 0
        if count_if_long and shown:
            count = count_if_long(len(shown), span, self.pixels) or count
        self.seconds = span * len(shown) / max(1, len(shown) - 1)  # to the end of its last frame
        self._shown_times = shown
        self._wanted = _sample(shown, count)
        self._start = min(self._wanted, default=0)

    def __len__(self) -> int:
        return len(self._wanted)

    def resample(self, choose: Callable[[int, float, int], Sequence[int] | None]) -> None:
        """`choose` takes its frames, its seconds and how many it gives now. It gives indices."""
        if chosen := choose(len(self._shown_times), self.seconds, len(self)):
            self._wanted = [self._shown_times[index] for index in chosen]

    def decode(self, make: Make[T], check: Callable[[], None]) -> list[T]:
        """The sampled frames. `check` runs before each packet, and raises to give up."""
        with suppress(_MisledError, av.FFmpegError):
            return self._by_packets(make, check)
        return self._by_frames(make, check)

    def _by_packets(self, make: Make[T], check: Callable[[], None]) -> list[T]:
        """Decode only from the keyframe before each wanted frame."""
        wanted, needed, start, made = set(self._wanted), set[int](), 0, []
        keys = [0, 0]
        for index, (time, packet) in enumerate(zip(self._times, self._packets, strict=True)):
            keys = [keys[1], index] if packet.key else keys
            if time in wanted:  # an open group's first frames refer to the group before
                needed.update(range(max(start, keys[time >= self._times[keys[1]]]), index + 1))
                start = index
        last = -math.inf
        for frame in self._frames(check, needed, wanted):
            if frame.pts is None or frame.pts <= last or frame.is_corrupt:
                raise _MisledError
            if (last := frame.pts) in wanted:
                made.append(make(self._shown(frame, (last - self._start) * self._tick)))
        if not made or len(made) < len(wanted):
            raise _MisledError
        return made

    def _by_frames(self, make: Make[T], check: Callable[[], None]) -> list[T]:
        """Decode it all to see what there is, and again to take the sample."""
        found = [(frame.pts or 0, frame.is_corrupt) for frame in self._frames(check)]
        whole = [index for index, (_, corrupt) in enumerate(found) if not corrupt]
        # A stream may start before its picture is complete, and stop within a frame.
        if not whole or whole[-1] - whole[0] >= len(whole):
            raise InputError("the video is damaged")
        times, tick = [found[index][0] for index in whole], self._tick
        if any(later <= earlier for earlier, later in pairwise(times)):
            times, tick = list(range(len(whole))), self._period
        places = dict(zip(times, whole, strict=True))
        wanted = {places[time]: (time - times[0]) * tick for time in _sample(times, len(self))}
        frames = enumerate(self._frames(check))
        return [make(self._shown(frame, wanted[i])) for i, frame in frames if i in wanted]

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        self._file.seek(0)
        allowed = {"format_whitelist": self._format or _CONTAINERS, "protocol_whitelist": "none"}
        with av.open(self._file, "r", self._format, self._limit, allowed) as container:
            cover = Disposition.attached_pic
            tracks = [track for track in container.streams.video if cover not in track.disposition]
            if not tracks:
                raise InputError("it has no video track")
            if not (tracks := [track for track in tracks if track.codec_context]):
                raise InputError("its video codec is not supported")
            yield container, max(tracks, key=_pixels)

    def _frames(
        self,
        check: Callable[[], None],
        needed: set[int] | None = None,
        wanted: set[int] | None = None,
    ) -> Iterator[av.VideoFrame]:
        """The frames of the `needed` packets, or of all. Each has its packet's time."""
        with self._open() as (container, stream):
            codec, started = stream.codec_context, False
            codec.options = dict(self._limit)
            codec.thread_type = "AUTO" if needed else "SLICE"  # frame threads report errors late
            packets = (packet for packet in container.demux(stream) if packet.size)
            for index, (time, packet) in enumerate(zip(self._times, packets, strict=False)):
                check()
                if needed is not None and index not in needed:
                    if index - 1 in needed:
                        yield from codec.decode(None)
                        codec.flush_buffers()
                    continue
                packet.pts, packet.dts = time, None
                # A frame that is neither sampled nor referred to need not be decoded.
                codec.skip_frame = "NONREF" if wanted and time not in wanted else "DEFAULT"
                try:
                    frames = codec.decode(packet)
                except av.FFmpegError:
                    if needed:
                        raise
                    if started and index < len(self._times) - 1:
                        raise InputError("the video is damaged") from None
                    continue
                started |= bool(frames)
                yield from frames
            yield from codec.decode(None)

    def _shown(self, frame: av.VideoFrame, time: float) -> Decoded:
        size = frame.width * self._aspect, frame.height
        scale, parts = min(1, LONG_SIDE / max(size)), frame.format.components
        deep = len(parts) == 1 and parts[0].bits > 8
        kind = "gray16le" if deep else "rgba" if any(p.is_alpha for p in parts) else "rgb24"
        width, height = (max(1, round(side * scale)) for side in size)
        pixels = frame.reformat(width, height, kind, src_color_range=frame.color_range).to_ndarray()
        side_data = frame.side_data.items() if self._has_notes else ()
        notes = {note.name: bytes(content) for note, content in side_data}
        tags = frame.color_primaries, frame.color_trc
        image = to_srgb(Image.fromarray(pixels), notes.get("ICC_PROFILE"), tags)
        if matrix := notes.get("DISPLAYMATRIX"):
            a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
            if a * d < b * c:
                image, a, b = ImageOps.mirror(image), -a, -b
            image = image.rotate(round(math.degrees(math.atan2(-b, a))), expand=True)
        return Decoded(image, (round(image.width / scale), round(image.height / scale)), time)


def _pixels(stream: av.VideoStream) -> int:
    return stream.codec_context.width * stream.codec_context.height


def _sample(times: Sequence[int], count: int) -> list[int]:
    """Evenly by index at a steady frame rate, as VG-LLM samples; otherwise evenly in time.

    A pause counts for one step at most, so no frame is taken twice.
    """
    if len(times) <= count or count == 1:
        return evenly_spaced(times, count)
    gaps, drift = np.diff(times), times - np.linspace(times[0], times[-1], len(times))
    if gaps.max() <= 2 * gaps.min() or np.abs(drift).max() <= 3 * np.median(gaps):
        return evenly_spaced(times, count)
    # With the k longest gaps as one step each, the others share the remaining steps.
    rest = np.sort(gaps).cumsum()[::-1][: count - 1]
    step = (rest / np.arange(count - 1, 0, -1)).min()
    clock = np.concatenate([[0], gaps.clip(max=step).cumsum()])
    picks = np.searchsorted(clock, step * (np.arange(count) + 1e-6), side="right") - 1
    return [times[index] for index in np.unique(picks)]
