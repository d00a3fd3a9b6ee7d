"""All the frames of a request's media, numbered through."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from blake3 import blake3

from merge3d.capture.archive import Archive
from merge3d.capture.check import Verdict, check_all
from merge3d.capture.gravity import UP_FRAMES, up_of
from merge3d.capture.stored import StoredFrame
from merge3d.errors import InputError
from merge3d.media.files import evenly_spaced


class FrameList:
    """Frames that came with a request, read as an `Archive`'s are."""

    def __init__(self, frames: Sequence[StoredFrame]) -> None:
        self._verdict = check_all(frames)
        self._frames = [self._verdict.apply(index, frame) for index, frame in enumerate(frames)]

    def revision(self) -> tuple[str, int]:
        facts = repr([(frame.key, frame.camera, frame.time) for frame in self._frames])
        return blake3(facts.encode()).hexdigest(), len(self._frames)

    def verdict(self) -> Verdict:
        return self._verdict

    def up(self) -> list[float] | None:
        return up_of(evenly_spaced(self._frames, UP_FRAMES))

    def digests(self) -> list[bytes]:
        return [frame.view_key for frame in self._frames]

    def frames(self, indices: Iterable[int]) -> dict[int, StoredFrame]:
        return {index: self._frames[index] for index in sorted(indices)}


class FrameSequence:
    """A stored scene counts with the length that it had when the request came."""

    def __init__(self, parts: Sequence[Archive | FrameList], lengths: Sequence[int]) -> None:
        self.parts, self.lengths = parts, lengths
        *self.starts, self.total = accumulate(lengths, initial=0)

    def get(self, indices: Iterable[int]) -> dict[int, StoredFrame]:
        wanted = set(indices)
        found: dict[int, StoredFrame] = {}
        for part, start, length in zip(self.parts, self.starts, self.lengths, strict=True):
            if own := [index - start for index in wanted if start <= index < start + length]:
                found |= {start + index: frame for index, frame in part.frames(own).items()}
        return found

    def place_of(self, index: int) -> int:
        """That of the medium which has this frame."""
        return bisect_right(self.starts, index) - 1

    def resolve(self, shown: Iterable[int]) -> list[int]:
        """The option `show` as indices from the start."""
        for index in shown:
            if not -self.total <= index < self.total:
                raise InputError(f"show names frame {index}, and there are 0 to {self.total - 1}")
        return [index % self.total for index in shown]

    def newest(self) -> list[int]:
        """The last frame of each stored scene that has been appended to."""
        parts = zip(self.parts, self.starts, self.lengths, strict=True)
        return [
            start + length - 1
            for part, start, length in parts
            if isinstance(part, Archive) and part.has_grown()
        ]
