"""Sent files and stored scenes to the scene that a model sees. Every interface uses this."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice
from typing import IO, TypeVar

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive
from merge3d.capture.clips import Packed, Packer
from merge3d.capture.keyframes import choose, focus_count, keyframe_count
from merge3d.capture.reader import Files, OpenFile, Reader
from merge3d.capture.sent import SentFile
from merge3d.capture.sequence import FrameList, FrameSequence
from merge3d.capture.shown import Shown
from merge3d.capture.stored import StoredFrame
from merge3d.media.decoder import Cancelled
from merge3d.media.limits import check_frames
from merge3d.options import Options
from merge3d.prompt import Marker
from merge3d.scene import Frame, Scene

T = TypeVar("T")
Medium = Archive | Files
"""What one place in a prompt stands for."""
Finder = Callable[[FrameSequence, int, int], list[list[int]]]
"""Takes the frames, how many a turn chooses and how many all may, and gives each turn's."""


Announce = Callable[[int], Callable[[Frame], None] | None]
"""Is told how many new frames a scene will have, and gives what takes each once it is decoded."""
DAY = 86_400  # seconds. Later times are on a clock, and the model is told those since the start


class SentClip(list[SentFile[IO[bytes]]]):
    """Images that were sent as one video."""


@dataclass(frozen=True)
class Loaded:
    """The overview's frames come first, and then those of each turn."""

    scene: Scene  # the overview. On a joint model the turns' frames are its `whole` ones
    focus: Scene | None  # on any other, they are a scene of their own
    indices: list[int]  # each frame's, counted through all the media
    times: list[float | None]
    markers: list[Marker]  # one for each frame, but a packed video's frames share one
    by_medium: list[int]  # how many markers of the overview each gave
    by_turn: list[int]  # how many further frames each has
    sent: int  # frames in all the media, shown or not
    parts: Sequence[Archive | FrameList] = ()  # each medium's frames, unless they are only pixels
    fault: str | None = None  # why a shown frame's depth or camera was not used

    @property
    def scenes(self) -> list[Scene]:
        return [self.scene, self.focus] if self.focus else [self.scene]


class Loader:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._layout, self._packer = reader, reader.layout, Packer(reader)
        self._most = reader.limits.max_frames
        self._chosen: ByteCache[list[int]] = ByteCache(2**20)

    def load(
        self,
        media: Sequence[Medium],
        options: Options,
        listed: bool,
        cancelled: Cancelled = None,
        find: Finder | None = None,
        head_start: Announce | None = None,
    ) -> Loaded:
        """The overview, and with `find` the frames that the turns choose or that `show` names."""
        files = [file for medium in media if not isinstance(medium, Archive) for file in medium]
        packs = self._layout.video_id is not None and options.video != "frames"
        packs = packs and not options.frame_labels
        reuse = not (packs and any(isinstance(medium, SentClip) for medium in media))
        open_files = partial(self._reader.open, files, cancelled, long=options.focus != 0)
        opened = open_files(reuse=reuse, packed=packs)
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
        runs = _runs(media, by_medium, lengths, packs)
        videos = {span: own for span, own in runs.items() if len(span) > 1}

        # Files that are all shown, and hold nothing but pixels, go straight to the model's size.
        chooses = bool(find and (focus or options.show))
        thinned = [c for c, size, n in zip(captures, sizes, counts, strict=True) if n < size]
        all_shown = all(isinstance(media[capture[0]], Archive) for capture in thinned)
        is_plain = all(file.camera is None and file.time is None for file in files)
        if all_shown and is_plain and not chooses:
            frames = FrameSequence(_parts(media, [[] for _ in files]), lengths)
            is_all = _length(opened) == frames.total
            ready, packed = self._read_whole(runs, packs, cancelled, head_start if is_all else None)
        else:
            if any(isinstance(file.media, list) for file in opened):
                opened = open_files(reuse=False, packed=packs)
            stored = self._reader.read_stored(opened, all_shown, cancelled)
            frames = FrameSequence(_parts(media, stored), lengths)
            ready, packed = {}, {}

        overview = self._overview(frames, dict(zip(map(tuple, captures), counts, strict=True)))
        further = self._further(frames, options, focus, len(overview), find) if find else []
        for span, own in videos.items():
            if packs and span not in packed and set(span) <= set(overview):
                packed[span] = self._packer.pack(own, cancelled, None)
        separate = set(overview).difference(*packed).union(*further)
        missing = frames.get(separate - set(ready))
        ready |= self._reader.at_model_size(missing, cancelled)
        faults = [frame.no_metres for frame in missing.values() if frame.no_metres]

        told = self._told_times(ready, frames, videos, options)
        shown = Shown(ready, told, options.frame_labels)
        firsts = shown.add(overview, packed)
        overview_frames = len(shown.frames)
        shown.add(chain(*further), {})
        scene, focus_scene = self._scenes(shown.frames, overview_frames, options.fit)
        places = [frames.place_of(index) for index in firsts]
        return Loaded(
            replace(scene, keyframes=tuple(overview)),
            focus_scene,
            indices=[*overview, *chain(*further)],
            times=shown.times,
            markers=shown.markers,
            by_medium=[places.count(place) for place in range(len(media))],
            by_turn=list(map(len, further)),
            sent=frames.total,
            parts=frames.parts,
            fault=faults[0] if faults else None,
        )

    def _told_times(
        self,
        ready: dict[int, Frame],
        frames: FrameSequence,
        videos: Collection[range],
        options: Options,
    ) -> dict[int, float]:
        """The seconds that the model is told beside separate frames."""
        told = {}
        for index, frame in ready.items():
            if frame.time is None or self._layout.video_id is None:
                continue
            if any(index in video for video in videos):
                if options.video != "frames":
                    told[index] = frame.time
            elif options.frame_labels:
                start = frames.starts[frames.place_of(index)]
                origin = frames.get([start])[start].time if abs(frame.time) >= DAY else 0
                told[index] = frame.time - (origin or 0)
        return told

    def _read_whole(
        self,
        runs: dict[range, list[OpenFile]],
        packs: bool,
        cancelled: Cancelled,
        head_start: Announce | None,
    ) -> tuple[dict[int, Frame], dict[range, Packed]]:
        """The separate frames by their indices, and the packed videos."""
        to_pack = {span for span in runs if packs and len(span) > 1}
        count = sum(-(-len(span) // 2) if span in to_pack else len(span) for span in runs)
        is_known = (
            isinstance(own[0].media, list) or self._packer.knows(own) for own in runs.values()
        )
        take = head_start(count) if head_start and not any(is_known) else None

        def read(span: range) -> Packed | list[Frame]:
            if span in to_pack:
                return self._packer.pack(runs[span], cancelled, take)
            return self._reader.read_whole(runs[span][0], cancelled, take)

        ready: dict[int, Frame] = {}
        packed: dict[range, Packed] = {}
        for span, found in zip(runs, self._reader.decoder.map(read, runs), strict=True):
            if isinstance(found, Packed):
                packed[span] = found
            else:
                ready |= dict(enumerate(found, span.start))
        return ready, packed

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


def _runs(
    media: Sequence[Medium], opened: list[list[OpenFile]], lengths: list[int], packs: bool
) -> dict[range, list[OpenFile]]:
    """Each file by its frames' indices. If they will be packed, a `SentClip`'s files are one."""
    runs = {}
    for medium, files, start in zip(media, opened, accumulate(lengths, initial=0), strict=False):
        for own in [files] if packs and isinstance(medium, SentClip) else ([f] for f in files):
            runs[range(start, start + _length(own))] = own
            start += _length(own)
    return runs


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
