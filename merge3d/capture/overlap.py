"""How far two views' depths lie apart, where both saw the same space."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from merge3d.capture.depth import COARSE
from merge3d.capture.stored import StoredFrame

ROWS, COLUMNS = COARSE
NEAR = 3.0  # metres. Beyond it sensors and poses are less exact, so gaps count in proportion
HIDDEN = 0.1  # metres behind a surface, from which on a point is out of sight, and proves nothing
CLOSE, WIDEST = 0.05, 0.3  # metres: a gap that counts as agreement, and the most that any counts
EDGE = 1.25  # a ratio of neighbouring depths, between which there is no surface
LEAST_POINTS = 30  # of the 384 that a pair is compared by
_ROW, _COLUMN = (axis.ravel() for axis in np.mgrid[1:ROWS:2, 1:COLUMNS:2].astype(np.float32))


class Views(NamedTuple):
    depth: np.ndarray  # [n, ROWS, COLUMNS] in metres, NaN where unknown
    lens: np.ndarray  # [n, 4]: fx, fy, cx and cy, in that grid's cells
    pose: np.ndarray  # [n, 4, 4]


def views_of(frames: Sequence[StoredFrame]) -> Views:
    """Each must have its coarse depth."""
    lenses, poses = [], []
    for frame in frames:
        assert frame.camera
        width, height = frame.size[::-1] if frame.turn > 4 else frame.size
        lenses.append(frame.camera.resized(COLUMNS / width, ROWS / height).intrinsics)
        poses.append(frame.camera.pose)
    depth = np.frombuffer(b"".join(frame.coarse for frame in frames), "<f2").astype(np.float32)
    return Views(depth.reshape(-1, ROWS, COLUMNS), np.array(lenses, np.float32), np.array(poses))


class Fit(NamedTuple):
    gap: float  # the mean, in metres. Infinite where the views do not overlap
    agreeing: int  # points


def disagreement(views: Views, pairs: np.ndarray) -> np.ndarray:
    """The median gap in metres of each of `pairs` [p, 2], or NaN where they do not overlap."""
    gaps = _visible_gaps(views, pairs)
    count = np.isfinite(gaps).sum(axis=1)
    median = np.sort(gaps, axis=1)[np.arange(len(pairs)), count // 2]
    return np.where(count >= LEAST_POINTS, median, np.nan)


def fit(views: Views, pairs: np.ndarray) -> Fit:
    """Of all the pairs together. A mean also notices a chair that is wrong before a right wall."""
    gaps = _visible_gaps(views, pairs)
    gaps = gaps[np.isfinite(gaps)]
    if len(gaps) < LEAST_POINTS:
        return Fit(np.inf, 0)
    return Fit(float(np.minimum(gaps, WIDEST).mean()), int((gaps < CLOSE).sum()))


def in_sight(views: Views, points: np.ndarray) -> np.ndarray:
    """Whether each view plainly shows most of these world points."""
    local = (points - views.pose[:, None, :3, 3]) @ views.pose[:, :3, :3]
    x, y, z = np.moveaxis(local, 2, 0)
    fx, fy, cx, cy = views.lens.T[..., None]
    with np.errstate(all="ignore"):
        column, row = np.round(cx + fx * x / z), np.round(cy + fy * y / z)
    inside = (z > 0) & (column >= 1) & (column < COLUMNS - 1) & (row >= 1) & (row < ROWS - 1)
    cells = np.where(inside, row * COLUMNS + column, 0).astype(int)
    measured = np.take_along_axis(views.depth.reshape(-1, ROWS * COLUMNS), cells, axis=1)
    return (inside & (measured > z - 2 * HIDDEN)).mean(axis=1) > 0.6


def _visible_gaps(views: Views, pairs: np.ndarray) -> np.ndarray:
    """[p, points], both ways round. Infinite for a point that the other view could not see."""
    both_ways = np.stack([pairs, pairs[:, ::-1]], axis=1).reshape(-1, 2)
    with np.errstate(all="ignore"):
        gaps = _gaps(views, *both_ways.T).reshape(len(pairs), 2 * len(_ROW))
    return np.where(gaps > -HIDDEN, np.abs(gaps), np.inf)


def _gaps(views: Views, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """[p, points]: how far behind each of the source's points the target measured a surface."""
    z = views.depth[source, 1::2, 1::2].reshape(len(source), len(_ROW))
    fx, fy, cx, cy = views.lens[source].T[..., None]
    points = np.stack([(_COLUMN - cx) / fx * z, (_ROW - cy) / fy * z, z], axis=1)
    move = (np.linalg.inv(views.pose[target]) @ views.pose[source]).astype(np.float32)
    x, y, z = (move[:, :3, :3] @ points + move[:, :3, 3:]).swapaxes(0, 1)
    fx, fy, cx, cy = views.lens[target].T[..., None]
    column, row = cx + fx * x / z, cy + fy * y / z
    inside = (z > 0) & (column >= 0) & (column < COLUMNS - 1) & (row >= 0) & (row < ROWS - 1)
    column, row = np.where(inside, column, 0), np.where(inside, row, 0)
    measured = _between_cells(views.depth, target, column, row)
    return np.where(inside, (measured - z) / np.maximum(1, measured / NEAR), np.nan)


def _between_cells(
    depth: np.ndarray, view: np.ndarray, column: np.ndarray, row: np.ndarray
) -> np.ndarray:
    """The inverse of depth is linear across a plane, so that is what is blended."""
    left, top = np.floor(column), np.floor(row)
    across, down = column - left, row - top
    cell = (top * COLUMNS + left).astype(int) + view[:, None] * ROWS * COLUMNS
    corners = [1 / depth.take(cell + step) for step in (0, 1, COLUMNS, COLUMNS + 1)]
    upper = corners[0] + across * (corners[1] - corners[0])
    lower = corners[2] + across * (corners[3] - corners[2])
    is_smooth = np.maximum.reduce(corners) < EDGE * np.minimum.reduce(corners)
    return np.where(is_smooth, 1 / (upper + down * (lower - upper)), np.nan)
