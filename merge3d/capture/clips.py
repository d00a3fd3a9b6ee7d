"""A video as Qwen's processors pack it: every two frames share one grid of tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from merge3d.cache import ByteCache
from merge3d.capture.reader import OpenFile, Reader
from merge3d.media.decoder import Cancelled
from merge3d.media.images import Decoded
from merge3d.media.video import Video
from merge3d.prompt import Clip
from merge3d.scene import Frame, Shape


class Packed(NamedTuple):
    pairs: list[Frame]
    clip: Clip
    times: list[float]  # of each frame


class Packer:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._cache: ByteCache[Packed] = ByteCache(reader.cache.capacity // 2)

    def knows(self, files: Sequence[OpenFile]) -> bool:
        return self._cache.get(_key(files)) is not None

    def pack(
        self, files: Sequence[OpenFile], cancelled: Cancelled, ready: Callable[[Frame], None] | None
    ) -> Packed:
        """One video, or images that were sent as one. Each new pair goes to `ready` at once."""
        packed = self._cache.get(_key(files))
        if packed:
            self._reader.report("decode_cache_hits", len(packed.times))
            return packed
        packed = self._decode(files, cancelled, ready)
        self._cache.put(_key(files), packed, sum(pair.nbytes for pair in packed.pairs))
        return packed

    def _decode(
        self, files: Sequence[OpenFile], cancelled: Cancelled, ready: Callable[[Frame], None] | None
    ) -> Packed:
        layout, count = self._reader.layout, sum(len(file.media) for file in files)
        video = files[0].media if isinstance(files[0].media, Video) and len(files) == 1 else None
        shape: Shape | None = None
        pairs: list[Frame] = []
        times: list[float] = []
        unpaired: list[Tensor] = []  # [H, W, 3]

        def close_pair() -> None:
            pixels = torch.cat([unpaired[0], unpaired[-1]], dim=2)
            pairs.append(Frame(pixels.permute(2, 0, 1)))
            unpaired.clear()
            if ready:
                ready(pairs[-1])

        def take(seen: Decoded) -> None:
            nonlocal shape
            if video and seen.time == 0:  # its decoder starts again if the packets misled it
                pairs[:], times[:], unpaired[:] = [], [], []
            shape = shape or layout.video_shape(seen.size, count)
            # As in vLLM, images that are sent as a video are a second apart.
            times.append(len(times) if seen.time is None or len(files) > 1 else seen.time)
            unpaired.append(layout.resized(seen.image, shape).permute(1, 2, 0))
            if len(unpaired) == 2:
                close_pair()

        for file in files:
            assert not isinstance(file.media, list)
            self._reader.decoder.decode(file.media, file.label, take, cancelled)
        if unpaired:
            close_pair()
        seconds = video.seconds if video else times[-1] * len(times) / max(1, len(times) - 1)
        ends = zip(times[::2], [*times[1::2], times[-1]], strict=False)
        middles = tuple((first + second) / 2 for first, second in ends)
        return Packed(pairs, Clip(middles, 2 * seconds / len(times)), times)


def _key(files: Sequence[OpenFile]) -> tuple[object, ...]:
    return tuple((file.digest, len(file.media)) for file in files)
