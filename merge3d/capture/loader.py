"""Sent files and stored scenes to the scene that a model sees. Every interface uses this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TypeVar

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive
from merge3d.capture.keyframes import choose, focus_count, keyframe_count
from merge3d.capture.reader import Files, OpenFile, Reader
from merge3d.capture.sequence import FrameList, FrameSequence
from merge3d.capture.stored import StoredFrame
from merge3d.media.decoder import Cancelled
from merge3d.media.limits import check_frames
from merge3d.options import Options
from merge3d.scene import Frame, Scene

T = TypeVar("T")
Medium = Archive | Files
"""What one place in a prompt stands for."""
Finder = Callable[[FrameSequence, int, int], list[list[int]]]
"""Takes the frames, how many a turn chooses and how many all may, and gives each turn's."""


@dataclass(frozen=True)
class Loaded:
    """The overview's frames come first, and then those of each turn."""

    scene: Scene  # the overview. On a joint model the turns' frames are its `whole` ones
    focus: Scene | None  # on any other, they are a scene of their own
    indices: list[int]  # each frame's, counted through all the media
    times: list[float | None]
    by_medium: list[int]  # how many frames of the overview each gave
    by_turn: list[int]  # how many further frames each has
    sent: int  # frames in all the media, shown or not
    parts: Sequence[Archive | FrameList] = ()  # each medium's frames, unless they are only pixels
    fault: str | None = None  # why a shown frame's depth or camera was not used

    @property
    def scenes(self) -> list[Scene]:
        return [self.scene, self.focus] if self.focus else [self.scene]


class Loader:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._layout = reader, reader.layout
        self._most = reader.limits.max_frames
        self._chosen: ByteCache[list[int]] = ByteCache(2**20)

    def load(
        self,
        media: Sequence[Medium],
        options: Options,
        listed: bool,
        cancelled: Cancelled = None,
        find: Finder | None = None,
    ) -> Loaded:
        """The overview, and with `find` the frames that the turns choose or that `show` names."""
        files = [file for medium in media if not isinstance(medium, Archive) for file in medium]
        opened = self._reader.open(files, cancelled, long=options.focus != 0, reuse=True)
        by_medium = _per_medium(media, opened)
        lengths = [
            medium.header().frames if isinstance(medium, Archive) else _length(own)
            for medium, own in zip(media, by_medium, strict=True)
        ]
        captures = self._captures(media, lengths, options, listed)
        sizes = [sum(lengths[place] for place in capture) for capture in captures]
        focus = focus_count(sizes, options, self._most)
        counts = [keyframe_count(size, options, focus, self._most) for size in sizes]
        overview_count = sum(lengths) - sum(sizes) + sum(counts)
        check_frames(overview_count + len(options.show) + (options.focus or 0), self._most)

        # Files that are all shown, and hold nothing but pixels, go straight to the model's size.
        chooses = bool(find and (focus or options.show))
        thinned = [c for c, size, n in zip(captures, sizes, counts, strict=True) if n < size]
        all_shown = all(isinstance(media[capture[0]], Archive) for capture in thinned)
        is_plain = all(file.camera is None and file.time is None for file in files)
        ready: dict[int, Frame] = {}
        if all_shown and is_plain and not chooses:
            frames = FrameSequence(_parts(media, [[] for _ in files]), lengths)
            whole = self._reader.decoder.map(
                lambda f: self._reader.read_whole(f, cancelled), opened
            )
            for start, own in zip(frames.starts, _per_medium(media, whole), strict=True):
                ready |= dict(enumerate(chain(*own), start))
        else:
            if any(isinstance(file.media, list) for file in opened):
                opened = self._reader.open(files, cancelled, long=options.focus != 0, reuse=False)
            stored = self._reader.read_stored(opened, all_shown, cancelled)
            frames = FrameSequence(_parts(media, stored), lengths)

        overview = self._overview(frames, dict(zip(map(tuple, captures), counts, strict=True)))
        further = self._further(frames, options, focus, len(overview), find) if find else []
        indices = [*overview, *chain(*further)]
        missing = frames.get(set(indices) - set(ready))
        ready |= self._reader.at_model_size(missing, cancelled)
        faults = [frame.no_metres for frame in missing.values() if frame.no_metres]
        shown = [ready[index] for index in indices]
        scene, focus_scene = self._scenes(shown, len(overview), options.fit)
        spans = map(range, frames.starts, [*frames.starts[1:], frames.total])
        return Loaded(
            replace(scene, keyframes=tuple(overview)),
            focus_scene,
            indices,
            times=[frame.time for frame in shown],
            by_medium=[sum(index in span for index in overview) for span in spans],
            by_turn=list(map(len, further)),
            sent=frames.total,
            parts=frames.parts,
            fault=faults[0] if faults else None,
        )

    def keyframes(self, archive: Archive, length: int, count: int) -> list[int]:
        """Among a stored scene's first `length` frames."""
        with archive.transaction():
            key = archive.path, archive.header().nonce, length, count
            if chosen := self._chosen.get(key):
                return chosen
            frames = archive.frames(range(length))
        chosen = choose(list(frames.values()), count)
        self._chosen.put(key, chosen, 256 + 32 * count)
        return chosen

    def _captures(
        self, media: Sequence[Medium], lengths: list[int], options: Options, listed: bool
    ) -> list[list[int]]:
        """The one rule: a capture shows its keyframes, and any other medium all of its frames.

        Each stored scene is a capture, and so is each long video. The other files are one together,
        unless they are `listed` one by one, since text may then refer to them. Even so they are one
        if `keyframes` asks, and no other capture stands beside them.
        """
        alone = [
            place
            for place, medium in enumerate(media)
            if isinstance(medium, Archive) or lengths[place] > self._most
        ]
        others = [place for place in range(len(media)) if place not in alone]
        together = others and (not listed or (options.keyframes and not alone))
        return [[place] for place in alone] + ([others] if together else [])

    def _overview(self, frames: FrameSequence, counts: dict[tuple[int, ...], int]) -> list[int]:
        shown = set(range(frames.total))
        for places, count in counts.items():
            own = [frames.starts[p] + i for p in places for i in range(frames.lengths[p])]
            if count == len(own):
                continue
            part = frames.parts[places[0]]
            if isinstance(part, Archive):
                chosen = self.keyframes(part, len(own), count)
            else:
                chosen = choose(list(frames.get(own).values()), count)
            shown -= set(own) - {own[index] for index in chosen}
        return sorted(shown)

    def _further(
        self, frames: FrameSequence, options: Options, focus: int, overview: int, find: Finder
    ) -> list[list[int]]:
        """Each turn's frames. The last turn also has the newest ones, and those of `show`."""
        named = frames.resolve(options.show)
        room = self._most - overview - len(named)
        newest = [i for i in frames.newest() if i not in named][:room] if focus else []
        room -= len(newest)
        by_turn = find(frames, min(focus, room), room)
        if by_turn:
            chosen = [index for index in by_turn[-1] if index not in named]
            by_turn[-1] = [index for index in newest if index not in chosen] + chosen + named
        return by_turn

    def _scenes(self, frames: list[Frame], overview: int, fit: str) -> tuple[Scene, Scene | None]:
        further = frames[overview:]
        if self._layout.joint or not further:
            return replace(self._layout.scene(frames, fit), whole=len(further)), None
        return self._layout.scene(frames[:overview], fit), self._layout.scene(further, fit)


def _per_medium(media: Sequence[Medium], per_file: Sequence[T]) -> list[list[T]]:
    left = iter(per_file)
    return [[] if isinstance(m, Archive) else list(islice(left, len(m))) for m in media]


def _parts(
    media: Sequence[Medium], stored: Sequence[Sequence[StoredFrame]]
) -> list[Archive | FrameList]:
    pairs = zip(media, _per_medium(media, stored), strict=True)
    return [m if isinstance(m, Archive) else FrameList(list(chain(*own))) for m, own in pairs]


def _length(files: list[OpenFile]) -> int:
    return sum(len(file.media) for file in files)
