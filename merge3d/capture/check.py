"""A capture checked against itself: where its frames overlap, their depths must agree.

Each frame is compared with a few earlier ones, so an append costs the same at any length. The
verdict depends on the frames alone, and not on how many writes brought them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from merge3d.capture.overlap import Views, disagreement, views_of
from merge3d.capture.slips import GOOD, UNKNOWN, find_slip
from merge3d.capture.stored import StoredFrame
from merge3d.media.files import evenly_spaced

Frames = Callable[[Iterable[int]], dict[int, StoredFrame]]
STEPS = np.array([1, 4, 16, 64])  # back to the frames that one is compared with
RECORD = np.dtype([("frame", "<i4"), ("distance", "<f4"), ("gaps", "<f2", len(STEPS))])
"""Of each frame that has depth and a pose: its median depth, and its gaps to earlier ones."""
LIMIT = 0.12  # metres, from which on two views disagree
NEAREST, FARTHEST = 0.02, 300  # metres: what a view's median depth can be
STRAY_SHARE, RUN = 0.1, 3  # so many stray frames, or so many in a row, fail the capture
PROBES = 5  # pairs of each step, on which slips are tried
BATCH = 128  # frames in memory at once
STRAY = "its depth disagrees with the frames around it"


class Verdict(NamedTuple):
    reason: str | None  # why the capture has no metres
    strays: frozenset[int] = frozenset()  # lone frames that have none, in a capture that has

    def apply(self, index: int, frame: StoredFrame) -> StoredFrame:
        """A frame that failed keeps its files, but steers nothing and measures nothing."""
        fault = self.reason or (STRAY if index in self.strays else None)
        return replace(frame, voxels=b"", fault=fault) if fault and frame.voxels else frame


def check_all(frames: Sequence[StoredFrame]) -> Verdict:
    """For frames that are not stored."""

    def get(indices: Iterable[int]) -> dict[int, StoredFrame]:
        return {index: frames[index] for index in indices}

    return check_afresh(len(frames), get)


def check_afresh(count: int, get: Frames) -> Verdict:
    """For `count` frames of which there are no records yet."""
    return judge(compare(np.zeros(0, RECORD), range(count), get), count, get)


def compare(records: np.ndarray, new: range, get: Frames) -> np.ndarray:
    """The earlier frames' records, and then those of the `new` frames."""
    for start in range(0, len(new), BATCH):
        frames = {i: f for i, f in get(new[start : start + BATCH]).items() if f.coarse}
        if not frames:
            continue
        added = np.zeros(len(frames), RECORD)
        added["frame"], added["gaps"] = list(frames), np.nan
        first, records = len(records), np.concatenate([records, added])
        later, step = np.nonzero(np.arange(first, len(records))[:, None] >= STEPS)
        pairs = np.stack([first + later, first + later - STEPS[step]], axis=1)
        numbers = records["frame"][pairs]
        frames |= get(set(numbers.flat) - frames.keys())
        views, pairs = _views(frames, numbers)
        records["gaps"][first + later, step] = disagreement(views, pairs).clip(max=1000)
        depths = np.sort(views.depth[-len(added) :].reshape(len(added), -1), axis=1)
        middle = np.isfinite(depths).sum(axis=1) // 2
        records["distance"][first:] = depths[np.arange(len(added)), middle]
    return records


def judge(records: np.ndarray, count: int, get: Frames) -> Verdict:
    """From the records of all of a scene's `count` frames."""
    if not len(records):
        return Verdict(_what_is_missing(get(evenly_spaced(range(count), 8)).values()))
    numbers, distances = records["frame"], records["distance"]
    absurd = (distances < NEAREST) | (distances > FARTHEST)
    if _are_too_many(absurd):
        return Verdict(_wrong_unit(float(np.median(distances[absurd])), numbers[absurd][0]))

    gaps = records["gaps"].astype(np.float32)
    later, step = np.nonzero(np.isfinite(gaps))
    pairs, sizes = np.stack([later, later - STEPS[step]], axis=1), gaps[later, step]
    bad = sizes > LIMIT
    strays = 2 * _counts(pairs[bad], len(gaps)) > _counts(pairs, len(gaps))
    failed = _are_too_many(strays) or _mostly_disagree(bad, step) or _breaks(pairs, bad, len(gaps))

    for probes, is_whole in _probes(gaps):
        views, among = _views(get(set(numbers[probes].flat)), numbers[probes])
        slip = find_slip(views, among, failed, is_whole)
        if slip and not (failed and slip == UNKNOWN):
            where = "" if is_whole else f"in frames near {numbers[probes].max()}, "
            return Verdict(f"the frames' depths do not line up. It seems that {where}{slip}")
    if failed:
        second, first = numbers[pairs[bad][sizes[bad].argmax()]]
        return Verdict(
            f"where frames overlap, their depths disagree by {np.median(sizes[bad]):.2f} m, as in "
            f"frames {first} and {second}. It seems that {UNKNOWN}"
        )
    return Verdict(None, frozenset(numbers[strays | absurd].tolist()))


def _views(frames: dict[int, StoredFrame], pairs: np.ndarray) -> tuple[Views, np.ndarray]:
    """The frames in order, and the pairs of frame numbers as places among them."""
    numbers = sorted(frames)
    return views_of([frames[number] for number in numbers]), np.searchsorted(numbers, pairs)


def _counts(pairs: np.ndarray, length: int) -> np.ndarray:
    return np.bincount(pairs.ravel(), minlength=length)


def _are_too_many(marked: np.ndarray) -> bool:
    return bool(marked.mean() > STRAY_SHARE or np.convolve(marked, [1] * RUN).max() == RUN)


def _mostly_disagree(bad: np.ndarray, step: np.ndarray) -> bool:
    """Close frames of a video agree whatever is wrong, so each step also counts on its own."""
    each, each_bad = (np.bincount(steps, minlength=len(STEPS)) for steps in (step, step[bad]))
    return bool(4 * bad.sum() > len(bad) or ((each >= 8) & (2 * each_bad > each)).any())


def _breaks(pairs: np.ndarray, bad: np.ndarray, length: int) -> bool:
    """Whether the frames after some point disagree with those before, as when a tracker jumps."""

    def crossing(some: np.ndarray) -> np.ndarray:
        return np.cumsum(_counts(some[:, 1], length) - _counts(some[:, 0], length))

    wrong = crossing(pairs[bad])
    return bool(((wrong >= RUN) & (wrong > 0.8 * crossing(pairs))).any())


def _probes(gaps: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Pairs from the whole capture, and then those of its worst stretches."""
    pairs = []
    for step, column in zip(STEPS, gaps.T, strict=True):
        later = np.flatnonzero(np.isfinite(column))
        if not len(later) and step < STEPS[2]:  # a slip can hide that neighbours overlap
            later = np.arange(step, len(gaps))
        pairs += [(each, each - step) for each in evenly_spaced(later.tolist(), PROBES)]
    if pairs:
        yield np.array(pairs), True
    worst = np.nan_to_num(gaps[:, :2]).max(axis=1)
    for length in (length for length in (8, RUN) if length < len(gaps)):
        means = np.convolve(worst, np.ones(length) / length, "valid")
        if means.max() > GOOD:
            within = [(i, i - step) for step in (1, 2, 4) for i in range(step, length)]
            yield means.argmax() + np.array(within), False


def _wrong_unit(distance: float, frame: int) -> str:
    factor = 1000 if distance < NEAREST else 0.001
    return (
        f"the depth's unit is wrong or was not stated: frame {frame} would see things about "
        f"{distance:.2g} m away. State depth_scale, the metres in one unit. It is probably "
        f"{factor} times what was assumed: 1 for metres, and 0.001 for millimetres"
    )


def _what_is_missing(frames: Iterable[StoredFrame]) -> str:
    cameras = [frame.camera for frame in frames if frame.camera]
    if stated := [camera.no_metres for camera in cameras if camera.no_metres]:
        return stated[0]
    if not cameras:
        return "the frames came with no depth and no poses"
    if not any(camera.pose for camera in cameras):
        return "the frames have no poses"
    return "the frames have poses, but no depth readings"
