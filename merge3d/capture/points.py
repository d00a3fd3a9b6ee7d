"""A scene's surfaces as coloured points in the world, few enough for a page to draw."""

from functools import partial
from typing import NamedTuple

import numpy as np

from merge3d.capture.archive import Archive
from merge3d.capture.depth import CLOUD
from merge3d.capture.reader import Reader
from merge3d.capture.stored import StoredFrame
from merge3d.media.decoder import Cancelled
from merge3d.media.files import evenly_spaced
from merge3d.media.images import Decoded

MOST_FRAMES, MOST_POINTS = 128, 100_000
FINEST, COARSER = 0.04, 1.3  # metres between points, and its growth until they are few enough
_MIXING = 73_856_093, 19_349_663, 83_492_791  # primes that turn a cube's place into one number


class Points(NamedTuple):
    points: np.ndarray  # [N, 3] in metres
    colours: np.ndarray  # [N, 3] in uint8
    spacing: float


def coloured_points(archive: Archive, reader: Reader, cancelled: Cancelled) -> Points:
    """One for each cube of `spacing` that holds a surface. None without metres."""
    measured = [frame for frame in archive.frames().values() if frame.voxels]
    read = partial(_of_frame, reader, cancelled)
    parts = reader.decoder.map(read, evenly_spaced(measured, MOST_FRAMES))
    rows = np.concatenate([np.zeros((0, 6)), *parts])
    spacing = FINEST
    while True:
        cubes = np.floor(rows[:, :3] / spacing).astype(np.int64) * _MIXING
        _, firsts = np.unique(np.bitwise_xor.reduce(cubes, axis=1), return_index=True)
        rows = rows[firsts]
        if len(rows) <= MOST_POINTS:
            return Points(rows[:, :3], rows[:, 3:].astype(np.uint8), spacing)
        spacing *= COARSER


def _of_frame(reader: Reader, cancelled: Cancelled, frame: StoredFrame) -> np.ndarray:
    """Rows of a point and its colour."""

    def small(seen: Decoded) -> np.ndarray:
        return np.asarray(seen.image.resize(CLOUD[::-1], reducing_gap=2))

    colours = reader.decode(frame, small, cancelled)
    rows = np.concatenate([frame.read_depth().cloud(), colours], axis=2).reshape(-1, 6)
    return rows[np.isfinite(rows[:, 0])]
