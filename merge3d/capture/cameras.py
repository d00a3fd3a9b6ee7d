"""The `cameras` JSON: pinhole intrinsics and poses. This needs no NumPy, so the client uses it."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from merge3d.errors import InputError
from merge3d.media.files import label

FIELDS = "fx", "fy", "cx", "cy", "depth_scale", "camera_to_world"
MILLIMETRES = 0.001
RIGID = 0.02  # how far a rotation's rows may be from orthonormal: trackers drift, and files round


class Camera(NamedTuple):
    """Pixel (u, v) at depth z is the point ((u - cx) z / fx, (v - cy) z / fy, z)."""

    fx: float
    fy: float
    cx: float
    cy: float
    depth_scale: float  # metres per unit of the depth image
    pose: list[list[float]] | None  # camera to world, 4x4; None where tracking was lost
    turn: int = 1  # the EXIF orientation that makes those pixels upright


def parse_cameras(cameras: Any, names: list[str]) -> list[Camera]:
    """One camera for each of the frames `names`, from JSON or its value."""
    if isinstance(cameras, str | bytes):
        try:
            cameras = json.loads(cameras.encode() if isinstance(cameras, str) else cameras)
        except (ValueError, RecursionError) as error:
            raise InputError(f"cameras is not valid JSON: {error}") from None
    if not isinstance(cameras, dict):
        raise InputError("cameras must be an object with fx, fy, cx, cy and camera_to_world")
    for key in cameras:
        if key not in FIELDS:
            raise InputError(
                f"cameras has an unknown key, {key!r:.40}; it takes {', '.join(FIELDS)}"
            )
    columns = []
    for field in FIELDS:
        value = cameras.get(field, MILLIMETRES if field == "depth_scale" else None)
        if value is None:
            raise InputError(f"cameras has no {field}")
        columns.append(value if isinstance(value, list) else [value] * len(names))
        check_count(f"cameras.{field}", len(columns[-1]), names)
    parsed = []
    for index, (*numbers, pose) in enumerate(zip(*columns, strict=True)):
        try:
            fx, fy, cx, cy, scale = map(_number, numbers)
            if not (abs(fx) > 1e-6 < abs(fy) and 0 < scale <= 1000):
                raise ValueError("fx and fy must not be 0, and depth_scale must be in (0, 1000]")
            parsed.append(Camera(fx, fy, cx, cy, scale, _pose(pose)))
        except (ValueError, OverflowError) as error:
            raise InputError(f"the camera of {label(index, names)}: {error}") from None
    return parsed


def to_json(cameras: Sequence[Camera | None]) -> dict[str, list[Any]]:
    """A frame with no camera counts as lost."""
    rows = [camera or Camera(1, 1, 0, 0, MILLIMETRES, None) for camera in cameras]
    return {field: [row[place] for row in rows] for place, field in enumerate(FIELDS)}


def checked(cameras: Sequence[Camera | None], names: list[str]) -> list[Camera]:
    return parse_cameras(to_json(cameras), names)


def check_count(what: str, count: int, names: list[str]) -> None:
    if count != len(names):
        fault = f"{label(count, names)} has none" if count < len(names) else "there are too many"
        raise InputError(f"{what} has {count} entries for {len(names)} frames: {fault}")


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e12:
        raise ValueError(f"{value!r:.40} is not a finite number")
    return float(value)


def _pose(matrix: Any) -> list[list[float]] | None:
    """Trackers mark a lost pose with null, NaN, infinities or zeros."""
    if matrix is None:
        return None
    rows: Any = matrix if isinstance(matrix, list) and len(matrix) in (3, 4) else [None]
    if not all(isinstance(row, list) and len(row) == 4 for row in rows):
        raise ValueError("camera_to_world must hold a 4x4 matrix for each frame")
    values = [value for row in rows for value in row]
    unknown = (v is None or (type(v) is float and not math.isfinite(v)) for v in values)
    if any(unknown) or not any(values):
        return None
    pose = [*([*map(_number, row)] for row in rows), [0.0, 0.0, 0.0, 1.0]][:4]
    x, y, z = axes = [row[:3] for row in pose[:3]]
    errors = [_dot(a, b) - (a is b) for a in axes for b in axes]
    errors += [value - wanted for value, wanted in zip(pose[3], (0, 0, 0, 1), strict=True)]
    if max(map(abs, errors)) > RIGID:
        raise ValueError("its matrix is no rigid pose: it scales, shears or is transposed")
    if _dot([x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)], z) < 0:
        raise ValueError("its matrix is no rigid pose: it mirrors")
    return pose


def _dot(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True))
