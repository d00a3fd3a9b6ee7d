"""Which frames of a long capture the model sees. The time is linear in their number."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from merge3d.capture.stored import StoredFrame
from merge3d.media.files import evenly_spaced

DEFAULT_COUNT = 32
VOXEL = 0.2  # metres
THUMBNAIL = 16, 12  # pixels of a thumbnail, in which noise and a trembling hand hardly show
STEP, LEAST_STEP = 14.0, 0.3  # mean differences between thumbnails, of 255
SEEN_AGAIN = 0.02  # what a voxel is worth, each further time


def thumbnail_of(image: Image.Image) -> bytes:
    return image.resize(THUMBNAIL, Image.Resampling.BOX, reducing_gap=2).tobytes()


def voxels_of(cloud: np.ndarray) -> bytes:
    """The cells that some world points fall in: 21 bits an axis, which repeat after 400 km."""
    cells = np.floor(cloud[~np.isnan(cloud[..., 0])] / VOXEL).astype(np.int64) % 2**21
    return np.unique(cells @ [1, 2**21, 2**42]).astype("<i8").tobytes()


def shown_count(frames: int, asked: int | None, max_frames: int) -> int:
    return min(
        frames, asked or (frames if frames <= max_frames else min(DEFAULT_COUNT, max_frames))
    )


def choose(frames: Sequence[StoredFrame], count: int) -> list[int]:
    """Ascending. Frames with no depth or pose get their share of what changes."""
    if count >= len(frames):
        return list(range(len(frames)))
    thumbnails = np.frombuffer(b"".join(frame.thumbnail for frame in frames), np.uint8)
    thumbnails = thumbnails.reshape(len(frames), -1).astype(np.int16)
    measured = np.array([bool(frame.voxels) for frame in frames])
    placed, lost = np.flatnonzero(measured), np.flatnonzero(~measured)
    blind = round(count * (~measured[_steps(thumbnails, STEP)]).mean()) if len(lost) else 0
    blind = min(max(blind, count - len(placed)), len(lost))
    covering = _cover([frames[index].voxels for index in placed], count - blind)
    return sorted([*placed[covering].tolist(), *lost[_spread(thumbnails[lost], blind)].tolist()])


def _cover(voxels: list[bytes], count: int) -> list[int]:
    """Take the frame that adds most, again and again. Then let each give way to a better one."""
    if not count:
        return []
    starts = np.cumsum([0, *map(len, voxels)]) // 8
    cells, seen = np.unique(np.frombuffer(b"".join(voxels), "<i8"), return_inverse=True)
    times = np.zeros(len(cells), np.int32)
    chosen: list[int] = []
    for _ in range(2 * count):
        if len(chosen) == count:
            dropped = chosen.pop(0)
            times[seen[starts[dropped] : starts[dropped + 1]]] -= 1
        gains = np.add.reduceat((SEEN_AGAIN**times)[seen], starts[:-1])
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        times[seen[starts[best] : starts[best + 1]]] += 1
    return chosen


def _spread(thumbnails: np.ndarray, count: int) -> list[int]:
    """Evenly over the steps by which the view changes, so that standing still counts once."""
    step = STEP
    while len(steps := _steps(thumbnails, step)) < count and step > LEAST_STEP:
        step *= 0.8
    if count == 1:
        return [steps[len(steps) // 2]]
    repeats = sorted(set(range(len(thumbnails))) - set(steps))
    return evenly_spaced(steps, count) + evenly_spaced(repeats, max(count - len(steps), 0))


def _steps(thumbnails: np.ndarray, step: float) -> list[int]:
    """The frames that differ by `step` from the last such one."""
    steps, least = [0][: len(thumbnails)], step * thumbnails.shape[1]
    for index in range(1, len(thumbnails)):
        if np.abs(thumbnails[index] - thumbnails[steps[-1]]).sum() >= least:
            steps.append(index)
    return steps
