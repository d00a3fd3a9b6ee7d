"""An upright box around some points, and the gap between two sets of them."""

from typing import NamedTuple, Self

import numpy as np

from merge3d.rotations import angles_of, rotation

TURNS = np.radians(np.arange(0, 90, 3))
OUTLIERS = 0.01  # of the points, at each end of each axis
MOST_POINTS, TURNED_POINTS = 1500, 300  # that stand for a thing, and that decide its turn
SLAB, LEAST_TOP = 0.035, 0.5  # metres: half of a level face's thickness, and its least length


class Shape3D(NamedTuple):
    """In level axes."""

    centre: np.ndarray
    size: np.ndarray  # its length, width and height
    turn: np.ndarray  # 3x3, whose rows are the directions of those

    @classmethod
    def around(cls, points: np.ndarray, base: float | None = None) -> Self:
        """With the smallest footprint. It reaches down to `base`, on which the thing stands."""
        some = points[:: len(points) // TURNED_POINTS + 1, :2]
        along = some @ np.stack([np.cos(TURNS), np.sin(TURNS)])
        across = some @ np.stack([-np.sin(TURNS), np.cos(TURNS)])
        lengths, widths = (np.diff(_ends(values), axis=0)[0] for values in (along, across))
        best = ((lengths + 0.05) * (widths + 0.05)).argmin()
        angle = TURNS[best] + np.pi / 2 * (widths[best] > lengths[best])
        turn = rotation(2, -angle)
        low, high = _ends(points @ turn.T)
        low[2] = low[2] if base is None else min(low[2], base)
        return cls((low + high) / 2 @ turn, high - low, turn)

    def holds(self, points: np.ndarray, margin: float) -> np.ndarray:
        return (np.abs((points - self.centre) @ self.turn.T) <= self.size / 2 + margin).all(axis=1)

    def in_world(self, axes: np.ndarray) -> list[float]:
        """As a `bbox_3d`."""
        return [
            *(self.centre @ axes).tolist(),
            *self.size.tolist(),
            *angles_of((self.turn @ axes).T),
        ]


def level_top(points: np.ndarray) -> float | None:
    """The height of a table's top, or the like: a level face with only clutter on it."""
    heights = np.sort(points[:, 2])
    within = np.searchsorted(heights, heights + 2 * SLAB) - np.arange(len(heights))
    start = within.argmax()
    slab, above = heights[start : start + within[start]], len(heights) - start - within[start]
    is_broad = np.ptp(points[:, :2], axis=0).max() > LEAST_TOP
    is_top = len(slab) > 0.35 * len(heights) and above < 0.7 * len(slab)
    return float(np.median(slab)) if is_broad and is_top else None


def thinned(points: np.ndarray, most: int = MOST_POINTS) -> np.ndarray:
    """One for each small cell, so that a near view counts for no more than a far one."""
    cell = max(0.005, float(np.linalg.norm(np.ptp(points, axis=0))) / 80)
    cells = ((points - points.min(axis=0)) / cell).astype(np.int64) @ [1, 2**10, 2**20]
    firsts = np.unique(cells, return_index=True)[1]
    return points[firsts[:: len(firsts) // most + 1]]


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From each of the first points to the nearest of the second."""
    a, b = ((points - first[0]).astype(np.float32) for points in (first, second))
    squares = ((b * b).sum(axis=1) - 2 * a @ b.T).min(axis=1) + (a * a).sum(axis=1)
    return np.sqrt(squares.clip(min=0))


def gap(first: np.ndarray, second: np.ndarray) -> float:
    """Between the nearest surfaces. A few stray points do not make it shorter."""
    each_way = distances(first, second), distances(second, first)
    return float(np.mean([np.quantile(some, OUTLIERS / 2) for some in each_way]))


def _ends(values: np.ndarray) -> np.ndarray:
    beyond = round(OUTLIERS * (len(values) - 1))
    return np.sort(values, axis=0)[[beyond, -1 - beyond]]
