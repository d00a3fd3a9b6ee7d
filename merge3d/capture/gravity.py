"""Which way is up in a capture's world, and how each frame must be turned to stand upright."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from merge3d.capture.cameras import AXES, Camera
from merge3d.capture.overlap import Views, views_of
from merge3d.capture.stored import StoredFrame

DIRECTIONS = dict(zip(AXES, np.vstack([np.eye(3), -np.eye(3)]).astype(int), strict=True))
# Where up is in the stored pixels (right, down), for each EXIF orientation that only rotates.
UP_IN_PICTURE = {1: (0, -1), 6: (-1, 0), 3: (0, 1), 8: (1, 0)}
UP_FRAMES = 24  # of a scene, that are enough to show which way is up
STEADY = 0.3  # how much better another turn must be than the last frame's
LEVEL = 0.15  # the sine of a tilt that a hand does not notice
SOME_SWEEP, WIDE_SWEEP = 0.1, 0.45  # the spread of an axis that turns by 20 and by 100 degrees
CEILING = 0.7  # the sine of a pitch that nobody keeps for a whole capture
LEAST_TRAVEL = 0.5  # metres
CONES = 35, 25, 15, 10, 7, 7  # degrees around the estimate, within which surfaces correct it
FLOOR_SHARE = 0.02  # of all surfaces, what must be level for that
SAME_WAY = 0.999  # the cosine within which it is one of the world's axes


def set_upright(cameras: Sequence[Camera | None], last: Camera | None) -> list[Camera | None]:
    """Each with its `up` and its `turn`. `last` is the camera before these, if a scene has one."""
    posed = [camera for camera in cameras if camera and camera.pose]
    up = _stated(posed) or (last and last.up)
    if posed:
        up = _checked(up, posed)
    turn = last.turn if last and last.turn in UP_IN_PICTURE else 1
    if up and posed and not last:
        turn = _turn(_axes(posed)[:, :2].mean(axis=0) @ DIRECTIONS[up], turn)
    turned: list[Camera | None] = []
    for camera in cameras:
        if camera and up and camera.pose:
            turn = _turn(_axes([camera])[0, :2] @ DIRECTIONS[up], turn)
        turned.append(camera and camera._replace(up=up, turn=turn if up else 1))
    return turned


def up_of(frames: Sequence[StoredFrame]) -> list[float] | None:
    """A unit vector in the world: as it was stated, or else by the cameras and the floor."""
    posed = [f.camera for f in frames if f.camera and f.camera.pose and not f.fault]
    if not posed:
        return None
    if stated := _stated(posed):
        return DIRECTIONS[stated].tolist()
    up = _up_of_level_cameras(posed)
    if measured := [frame for frame in frames if frame.voxels and frame.coarse]:
        up = _nearest_floor(up, _normals(views_of(measured)))
    return next((axis for axis in DIRECTIONS.values() if up @ axis > SAME_WAY), up).tolist()


def upright_axes(camera: Camera) -> np.ndarray:
    """The rotation from the axes of the upright view, which a model sees, to the camera's own."""
    right, down = UP_IN_PICTURE.get(camera.turn, (0, -1))
    right *= np.sign(camera.fx * camera.fy)
    return np.array([[-down, -right, 0], [right, -down, 0], [0, 0, 1]])


def _up_of_level_cameras(cameras: Sequence[Camera]) -> np.ndarray:
    ups = np.array([UP_IN_PICTURE.get(camera.turn, (0, -1)) for camera in cameras])[..., None]
    across, down, _ = _axes(cameras).swapaxes(0, 1)
    mean = (ups[:, 0] * across + ups[:, 1] * down).mean(axis=0)
    mean /= max(np.linalg.norm(mean), 1e-9)
    level = ups[:, 0] * down - ups[:, 1] * across
    for axis in DIRECTIONS.values():
        if mean @ axis > 0.72 and _is_level(level, axis) and _spread(level) < WIDE_SWEEP:
            return axis
    if _spread(level) < 2 * SOME_SWEEP:  # they do not span the horizontal plane
        return mean
    normal = np.linalg.eigh(level.T @ level).eigenvectors[:, 0]
    return normal * np.copysign(1, normal @ mean)


def _normals(views: Views) -> np.ndarray:
    """[n, 3]: of the surfaces that were measured, in the world."""
    row, column = np.indices(views.depth.shape[1:])
    fx, fy, cx, cy = views.lens.T[..., None, None]
    rays = np.broadcast_arrays((column - cx) / fx, (row - cy) / fy, 1)
    points = np.stack(rays, axis=-1) * views.depth[..., None]
    across, down = points[:, 1:-1, 2:] - points[:, 1:-1, :-2], points[:, 2:] - points[:, :-2]
    normals = np.einsum("nij,nhwj->nhwi", views.pose[:, :3, :3], np.cross(across, down[:, :, 1:-1]))
    lengths = np.linalg.norm(normals, axis=-1)
    return normals[lengths > 0] / lengths[lengths > 0, None]


def _nearest_floor(up: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Floors, tables and ceilings are level, as a camera only roughly is."""
    found = up
    for degrees in CONES:
        cosines = normals @ found
        within = np.abs(cosines) > np.cos(np.radians(degrees))
        if within.sum() <= FLOOR_SHARE * len(normals):
            return up
        found = np.sign(cosines[within]) @ normals[within]
        found /= np.linalg.norm(found)
    return found


def _stated(cameras: Sequence[Camera]) -> str | None:
    counts = Counter(camera.up for camera in cameras if camera.up)
    return max(counts, key=counts.__getitem__, default=None)


def _checked(stated: str | None, cameras: Sequence[Camera]) -> str | None:
    """Files are often converted from another world. The poses then speak against their format."""
    across, down, ahead = _axes(cameras).swapaxes(0, 1)
    if stated and len(cameras) > 2:
        others = [axis for axis in DIRECTIONS.values() if not axis @ DIRECTIONS[stated]]
        swept = [way for way in (across, down) if _spread(way) > WIDE_SWEEP]
        turns_otherwise = any(_is_level(way, axis) for way in swept for axis in others)
        if turns_otherwise or (ahead @ DIRECTIONS[stated]).mean() > CEILING:
            stated = None
    if stated or _spread(down) < max(SOME_SWEEP, _spread(across)):
        return stated
    # It turned about its picture's width. That is a phone held upright, unless it only nodded.
    steps = np.diff(np.array([camera.pose for camera in cameras])[:, :3, 3], axis=0)
    sideways, forward = (np.abs((steps * way[1:]).sum(axis=1)).sum() for way in (down, ahead))
    if _spread(down) < WIDE_SWEEP and sideways < max(LEAST_TRAVEL, forward):
        return None
    for name in "y", "z":
        if _is_level(down, DIRECTIONS[name]) and (ahead @ DIRECTIONS[name]).mean() < LEVEL:
            return name
    return None


def _turn(up: np.ndarray, last: int) -> int:
    """A camera that looks at the floor, or is held aslant, keeps the last frame's turn."""
    scores = {turn: up @ way + STEADY * (turn == last) for turn, way in UP_IN_PICTURE.items()}
    return max(scores, key=scores.__getitem__)


def _axes(cameras: Sequence[Camera]) -> np.ndarray:
    """[n, 3, 3]: the world's directions of each picture's right, its down and its view."""
    rotations = np.array([camera.pose for camera in cameras])[:, :3, :3]
    signs = np.sign([(camera.fx, camera.fy, 1) for camera in cameras])
    return rotations.swapaxes(1, 2) * signs[..., None]


def _spread(directions: np.ndarray) -> float:
    """How far unit vectors reach beside their main line, from 0 to 0.71."""
    variances = np.linalg.eigvalsh(directions.T @ directions / len(directions))
    return float(np.sqrt(max(variances[1], 0)))


def _is_level(directions: np.ndarray, up: np.ndarray) -> bool:
    return bool(np.sqrt(np.mean((directions @ up) ** 2)) < LEVEL)
