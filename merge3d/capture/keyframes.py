"""Which frames of a long capture make its overview. The time is linear in their number.

Frames are taken in order, and each either replaces one keyframe or is passed over. So appending a
frame changes one keyframe at most, and the choice still depends on the frames alone.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from merge3d.capture.stored import StoredFrame
from merge3d.options import Options

BLIND_COUNT = 32  # keyframes by default
FOCUSED_COUNT = 8  # and where the question chooses further frames
DEFAULT_FOCUS = 4
VOXEL = 0.2  # metres
THUMBNAIL = 16, 12  # pixels, in which noise and a trembling hand hardly show
STEP, LEAST_STEP = 14.0, 3.0  # mean differences between thumbnails, of 255
SEEN_AGAIN = 0.02  # what a voxel is worth, each further time
END_WEIGHT = 2  # of the stretch after the last keyframe, which none sees from its other end
HANDICAP = 0.97  # of a new frame, so that it must be better than the one that it replaces


def thumbnail_of(image: Image.Image) -> bytes:
    return image.resize(THUMBNAIL, Image.Resampling.BOX, reducing_gap=2).tobytes()


def voxels_of(cloud: np.ndarray) -> bytes:
    """The cells that some world points fall in: 21 bits an axis, which repeat after 400 km."""
    cells = np.floor(cloud[~np.isnan(cloud[..., 0])] / VOXEL).astype(np.int64) % 2**21
    return np.unique(cells @ [1, 2**21, 2**42]).astype("<i8").tobytes()


def focus_count(lengths: Iterable[int], options: Options, max_frames: int) -> int:
    """How many frames each question chooses, beside captures of these lengths."""
    if options.focus is not None:
        return options.focus
    if all(length <= (options.keyframes or max_frames) for length in lengths):
        return 0
    room = max_frames - len(options.show) - (options.keyframes or max_frames // 2)
    return max(0, min(DEFAULT_FOCUS, room))


def keyframe_count(length: int, options: Options, focus: int, max_frames: int) -> int:
    room = max_frames - focus - len(options.show)
    if options.keyframes or length <= room:
        return min(length, options.keyframes or length)
    return max(1, min(FOCUSED_COUNT if focus else BLIND_COUNT, room))


def choose(frames: Sequence[StoredFrame], count: int) -> list[int]:
    """Ascending. Frames with no depth or pose get their share of what changes."""
    if count >= len(frames):
        return list(range(len(frames)))
    travel = _travel(frames)
    placed, lost = _Coverage([frame.voxels for frame in frames]), _Spacing(travel)
    lost_travel = 0.0
    for index, frame in enumerate(frames):
        own = placed if frame.voxels else lost
        own.add(index)
        if own is lost:
            lost_travel += travel[index] - travel[index - 1] if index else travel[0]
        if len(placed.members) + len(lost.members) > count:
            share = round(count * lost_travel / travel[index])
            crowded = lost if len(lost.members) > share or not placed.members else placed
            crowded.drop_one()
    return sorted(placed.members + lost.members)


class _Coverage:
    """Keeps the frames that together see the most voxels."""

    def __init__(self, voxels: list[bytes]) -> None:
        self.members: list[int] = []
        cells, numbers = np.unique(np.frombuffer(b"".join(voxels), "<i8"), return_inverse=True)
        self._seen = np.split(numbers, np.cumsum([len(each) // 8 for each in voxels]))
        self._times = np.zeros(len(cells), np.int32)  # that the members see each
        self._worth = SEEN_AGAIN ** np.arange(len(voxels) + 1.0)

    def add(self, index: int) -> None:
        self.members.append(index)
        self._times[self._seen[index]] += 1

    def drop_one(self) -> None:
        seen = [self._seen[index] for index in self.members]
        starts = np.cumsum([0, *map(len, seen[:-1])])
        losses = np.add.reduceat(self._worth.take(self._times.take(np.concatenate(seen))), starts)
        losses[-1] *= HANDICAP
        dropped = self.members.pop(int(losses.argmin()))
        self._times[self._seen[dropped]] -= 1


class _Spacing:
    """Keeps frames that are spread evenly along the way, so that standing still counts once."""

    def __init__(self, travel: np.ndarray) -> None:
        self.members: list[int] = []
        self._travel = travel

    def add(self, index: int) -> None:
        self.members.append(index)

    def drop_one(self) -> None:
        """The one whose loss adds least to the sum of the squared gaps. The first one stays."""
        gaps = np.diff(self._travel[self.members])
        losses = np.concatenate([[np.inf], gaps[:-1] * gaps[1:], gaps[-1:] ** 2 * END_WEIGHT])
        self.members.pop(int(losses.argmin()))


def _travel(frames: Sequence[StoredFrame]) -> np.ndarray:
    """How far the picture has changed by each frame, in steps. One frame adds a step at most."""
    thumbnails = np.frombuffer(b"".join(frame.thumbnail for frame in frames), np.uint8)
    thumbnails = thumbnails.reshape(len(frames), -1).astype(np.int16)
    moves, last = np.full(len(frames), 1e-6), thumbnails[0]
    for index, thumbnail in enumerate(thumbnails):
        change = np.abs(thumbnail - last).sum() / len(last)
        if change >= LEAST_STEP:
            moves[index], last = min(1, change / STEP), thumbnail
    return moves.cumsum()
