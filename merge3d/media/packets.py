"""What a clip holds, from its packets alone."""

import io
import re
from collections.abc import Callable
from typing import IO, NamedTuple

import av
from av.container import InputContainer

from merge3d.errors import InputError

_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT = bytes.fromhex("18538067")


class Packet(NamedTuple):
    time: int | None  # in the stream's time base
    key: bool  # decoding can start here
    hidden: bool  # a clip that was trimmed without re-encoding hides its lead-in


def list_packets(
    container: InputContainer, stream: av.VideoStream, file: IO[bytes], check: Callable[[], None]
) -> list[Packet]:
    """The video's packets, in the file's order. A clip whose end is lost is refused."""
    packets, end, cut = [], 0.0, False
    try:
        for packet in filter(lambda packet: packet.size, container.demux()):
            check()
            time, cut = packet.dts if packet.pts is None else packet.pts, packet.is_corrupt
            if time is not None and packet.time_base:
                end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index == stream.index:
                packets.append(Packet(time, packet.is_keyframe, packet.is_discard))
    except av.FFmpegError:
        if file.read(1):  # at the very end, it is only a recording that was stopped
            raise InputError("the video is damaged") from None
        cut = True

    # Durations are often wrong, so a short clip counts as cut only if bytes are missing too.
    size = file.seek(0, io.SEEK_END)
    cut |= _stated_size(container.format.name, file) > size
    cut |= any(entry.pos + entry.size > size for entry in stream.index_entries[-1:])
    if stream.frames:
        short = len(packets) < stream.frames or (cut and "mov" in container.format.name)
    elif container.duration:
        short = end < container.duration / av.time_base - 0.1
    else:
        short = container.format.name == "asf"  # FFmpeg drops the duration of a cut one
    if cut and short:
        raise InputError("the video is truncated")
    return packets


def _stated_size(container: str, file: IO[bytes]) -> int:
    """The bytes that a header promises, which FFmpeg does not pass on. 0 for a live recording."""
    file.seek(0)
    head = file.read(4096)
    if container == "avi":
        return int.from_bytes(head[4:8], "little") % (2**32 - 1)
    if container == "asf" and (found := re.search(re.escape(_ASF_PROPERTIES), head)):
        return int.from_bytes(head[found.end() + 24 :][:8], "little")
    if "matroska" in container and (number := head.partition(_MATROSKA_SEGMENT)[2]):
        length = 9 - number[0].bit_length()
        unknown = 2 ** (7 * length) - 1
        return (int.from_bytes(number[:length]) & unknown) % unknown
    return 0
