"""The `cameras` JSON: lenses and poses. This needs no NumPy, so the client uses it."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from merge3d.errors import InputError
from merge3d.media.files import label

Matrix = list[list[float]]
MILLIMETRES = 0.001
RIGID = 0.02  # how far a rotation's rows may be from orthonormal: trackers drift, and files round
INTRINSICS = "fx", "fy", "cx", "cy"
COEFFICIENTS = "k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"  # in OpenCV's order
AXES = "x", "y", "z", "-x", "-y", "-z"
MAX_REASON = 1000  # characters
OPTIONAL = "distortion", "fisheye", "depth_camera", "up", "no_metres"
FIELDS = (*INTRINSICS, "depth_scale", "camera_to_world", *OPTIONAL)


class Camera(NamedTuple):
    """With no distortion, pixel (u, v) at depth z is ((u - cx) z / fx, (v - cy) z / fy, z).

    The default intrinsics stand for those that are not known.
    """

    fx: float = 1
    fy: float = 1
    cx: float = 0
    cy: float = 0
    depth_scale: float = MILLIMETRES  # metres per unit of the depth image
    pose: Matrix | None = None  # camera to world, 4x4; None where tracking was lost
    turn: int = 1  # the EXIF orientation that makes those pixels upright
    distortion: dict[str, float] | None = None
    fisheye: bool | None = None  # the distortion is then OpenCV's equidistant model
    depth_camera: dict[str, Any] | None = None  # a second sensor's intrinsics and depth_to_colour
    up: str | None = None  # the world's axis that points away from the ground
    no_metres: str | None = None  # why these numbers must not be used to measure

    @property
    def intrinsics(self) -> tuple[float, float, float, float]:
        return self.fx, self.fy, self.cx, self.cy

    def resized(self, across: float, down: float) -> "Camera":
        """For frames that are so many times as wide and as high."""
        cx, cy = (self.cx + 0.5) * across - 0.5, (self.cy + 0.5) * down - 0.5
        return self._replace(fx=self.fx * across, fy=self.fy * down, cx=cx, cy=cy)


def parse_cameras(
    cameras: Any, names: list[str], earlier: Sequence[Camera | None] = ()
) -> list[Camera]:
    """One camera for each of the frames `names`, from JSON or its value.

    With `earlier` cameras, keys that are left out keep their values, except for `no_metres`.
    """
    if isinstance(cameras, str | bytes):
        try:
            cameras = json.loads(cameras.encode() if isinstance(cameras, str) else cameras)
        except (ValueError, RecursionError) as error:
            raise InputError(f"cameras is not valid JSON: {error}") from None
    if not isinstance(cameras, dict) or not cameras:
        raise InputError("cameras must be an object with fx, fy, cx, cy and camera_to_world")
    for key in cameras:
        if key not in FIELDS:
            raise InputError(
                f"cameras has an unknown key, {key!r:.40}; it takes {', '.join(FIELDS)}"
            )
    defaults = to_json(earlier) if earlier else {"depth_scale": MILLIMETRES}
    cameras = defaults | {"no_metres": None} | cameras
    columns = []
    for field in FIELDS:
        value = cameras.get(field)
        if value is None and field not in OPTIONAL:
            raise InputError(f"cameras has no {field}")
        columns.append(value if isinstance(value, list) else [value] * len(names))
        check_count(f"cameras.{field}", len(columns[-1]), names)
    parsed = []
    for index, row in enumerate(zip(*columns, strict=True)):
        try:
            parsed.append(_camera(dict(zip(FIELDS, row, strict=True))))
        except (ValueError, OverflowError) as error:
            raise InputError(f"the camera of {label(index, names)}: {error}") from None
    return parsed


def to_json(cameras: Sequence[Camera | None]) -> dict[str, Any]:
    """A frame with no camera counts as lost. A value that all frames share is written once."""
    rows = [camera or Camera() for camera in cameras]
    columns: dict[str, Any] = {}
    for field in FIELDS:
        if field == "camera_to_world":
            columns[field] = [row.pose for row in rows]
            continue
        values = [getattr(row, field) for row in rows]
        if any(value != values[0] for value in values):
            columns[field] = values
        elif values[0] is not None:
            columns[field] = values[0]
    return columns


def checked(cameras: Sequence[Camera | None], names: list[str]) -> list[Camera]:
    return parse_cameras(to_json(cameras), names)


def check_count(what: str, count: int, names: list[str]) -> None:
    if count != len(names):
        fault = f"{label(count, names)} has none" if count < len(names) else "there are too many"
        raise InputError(f"{what} has {count} entries for {len(names)} frames: {fault}")


def _camera(given: dict[str, Any]) -> Camera:
    scale, reason = _number(given["depth_scale"]), given["no_metres"]
    if not 0 < scale <= 1000:
        raise ValueError("depth_scale must be in (0, 1000]")
    if given["up"] not in (None, *AXES):
        raise ValueError(f"up must be one of {', '.join(AXES)}")
    if not isinstance(reason, str | None):
        raise ValueError("no_metres must be a text")
    return Camera(
        **_lens(given),
        depth_scale=scale,
        pose=_pose(given["camera_to_world"]),
        depth_camera=_depth_camera(given["depth_camera"]),
        up=given["up"],
        no_metres=reason[:MAX_REASON].encode(errors="replace").decode() if reason else None,
    )


def _lens(given: dict[str, Any]) -> dict[str, Any]:
    values = {name: _number(given[name]) for name in INTRINSICS}
    if min(abs(values["fx"]), abs(values["fy"])) <= 1e-6:
        raise ValueError("fx and fy must not be 0")
    if not isinstance(fisheye := given.get("fisheye"), bool | None):
        raise ValueError("fisheye must be true or false")
    return values | {"distortion": _distortion(given.get("distortion")), "fisheye": fisheye or None}


def _distortion(given: Any) -> dict[str, float] | None:
    if given is None:
        return None
    if not isinstance(given, dict) or given.keys() - COEFFICIENTS:
        raise ValueError(f"distortion must be an object with some of {', '.join(COEFFICIENTS)}")
    return {name: _number(given[name]) for name in COEFFICIENTS if given.get(name)} or None


def _depth_camera(given: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    needed = {*INTRINSICS, "depth_to_colour"}
    if not isinstance(given, dict) or given.keys() - {"distortion", "fisheye"} != needed:
        raise ValueError("depth_camera must be an object with fx, fy, cx, cy and depth_to_colour")
    if not (offset := _pose(given["depth_to_colour"])):
        raise ValueError("depth_to_colour must be a 4x4 matrix")
    return _lens(given) | {"depth_to_colour": offset}


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e12:
        raise ValueError(f"{value!r:.40} is not a finite number")
    return float(value)


def _pose(matrix: Any) -> Matrix | None:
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
