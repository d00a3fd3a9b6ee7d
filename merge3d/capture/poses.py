"""Poses as files write them, to 4x4 matrices. This needs no NumPy, so the client uses it."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence

from merge3d.capture.cameras import Matrix

IDENTITY: Matrix = [[float(row == column) for column in range(4)] for row in range(4)]
NEAR_SECONDS = 0.05  # within which a pose counts for a frame
GAP_SECONDS = 1.0  # across which poses are blended


def from_rows(values: Sequence[float]) -> Matrix:
    return [list(values[start : start + 4]) for start in range(0, len(values), 4)]


def from_opengl(matrix: Matrix) -> Matrix:
    """Of a camera that looks along -z with y up."""
    return [[x, -y, -z, t] for x, y, z, t in matrix]


def from_quaternion(position: Sequence[float], quaternion: Sequence[float]) -> Matrix:
    """Its real part comes last. One of zeros gives zeros, which is a lost pose."""
    (tx, ty, tz), (x, y, z, w) = position, quaternion
    if not (norm := x * x + y * y + z * z + w * w):
        return from_rows([0.0] * 16)
    s = 2 / norm
    return [
        [1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w), tx],
        [s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w), ty],
        [s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y), tz],
        [0.0, 0.0, 0.0, 1.0],
    ]


def quaternion_of(axis_angle: Sequence[float]) -> list[float]:
    angle = math.hypot(*axis_angle)
    scale = math.sin(angle / 2) / angle if angle else 0
    return [*(scale * part for part in axis_angle), math.cos(angle / 2)]


def compose(first: Matrix, second: Matrix) -> Matrix:
    columns = list(zip(*second, strict=True))
    return [[a * w + b * x + c * y + d * z for w, x, y, z in columns] for a, b, c, d in first]


def invert(pose: Matrix) -> Matrix:
    *axes, (tx, ty, tz) = zip(*pose[:3], strict=True)
    return [*([x, y, z, -(x * tx + y * ty + z * tz)] for x, y, z in axes), IDENTITY[3]]


class Track:
    """A pose over time, which is usually logged at other moments than the frames."""

    def __init__(self) -> None:
        self._times, self._values = array("d"), array("d")
        self.moves = False

    def add(self, time: float, position: Sequence[float], quaternion: Sequence[float]) -> None:
        values, place = array("d", [*position, *quaternion]), bisect_left(self._times, time)
        self.moves |= bool(self._times) and values != self._values[:7]
        self._times.insert(place, time)
        self._values[7 * place : 7 * place] = values

    def at(self, time: float) -> Matrix | None:
        """None where the log has a gap. A pose that never changes holds at any time."""
        after = bisect_left(self._times, time)
        before, after = max(after - 1, 0), min(after, len(self._times) - 1)
        start, end = self._times[before], self._times[after]
        first, second = (self._values[7 * place : 7 * place + 7] for place in (before, after))
        if start < end and (end - start <= GAP_SECONDS or first == second):
            share = (time - start) / (end - start)
        elif min(abs(time - start), abs(time - end)) <= NEAR_SECONDS or not self.moves:
            share = abs(time - end) < abs(time - start)
        else:
            return None
        if math.dist(first[3:], second[3:]) > math.sqrt(2):  # q and -q are one rotation
            second[3:] = array("d", [-part for part in second[3:]])
        blend = [a + share * (b - a) for a, b in zip(first, second, strict=True)]
        return from_quaternion(blend[:3], blend[3:])
