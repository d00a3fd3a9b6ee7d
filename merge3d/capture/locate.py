"""A pixel or a box in one frame, as a place in the world."""

from collections.abc import Sequence

import numpy as np

from merge3d.capture.depth import Depth
from merge3d.capture.gravity import upright_axes
from merge3d.capture.lens import pixels_of
from merge3d.errors import InputError

Place = dict[str, list[float]]
HOLE = 0.01  # of the view's side: how far a pixel with no depth may borrow its neighbours'
SAMPLES = 65  # along each side of a box


def locate_pixel(depth: Depth, pixel: Sequence[float]) -> Place:
    u, v = map(np.array, pixel)
    if not (-0.5 <= u <= depth.size[0] and -0.5 <= v <= depth.size[1]):
        raise InputError(f"the pixel is outside the frame's {depth.size[0]}x{depth.size[1]}")
    if np.isnan(z := depth.at(u, v)):
        reach = HOLE * max(depth.size)
        z = _middle(depth.at(*_grid(u - reach, v - reach, u + reach, v + reach)), "at that pixel")
    return {"point": _point(depth, u, v, z).tolist()}


def locate_box(depth: Depth, box: Sequence[float]) -> Place:
    """The point is on the visible surface. The box bounds that surface along the world's axes."""
    low, high = np.sort(np.reshape(box, (2, 2)), axis=0)
    if (high < -0.5).any() or (low > depth.size).any():
        raise InputError(f"the box is outside the frame's {depth.size[0]}x{depth.size[1]}")
    low, high = (np.clip(corner, -0.5, np.subtract(depth.size, 0.5)) for corner in (low, high))
    centre, quarter = (low + high) / 2, (high - low) / 4
    u, v = _grid(*low, *high)
    readings, inner = depth.at(u, v), depth.at(*_grid(*centre - quarter, *centre + quarter))
    z = _middle(readings if np.isnan(inner).all() else inner, "in that box")
    # Whatever is farther from that depth than the box is wide is background, or in front of it.
    reach = z * max(np.abs((high - low) / (depth.camera.fx, depth.camera.fy)))
    points = depth.world(u, v, readings)[np.abs(readings - z) <= reach]
    point = _point(depth, centre[0], centre[1], z)
    least, most = np.nanquantile(np.vstack([point, points]), [0.01, 0.99], axis=0)
    bounds = np.concatenate([(least + most) / 2, most - least, np.zeros(3)])
    return {"point": point.tolist(), "bbox_3d": bounds.tolist()}


def locate_box_3d(depth: Depth, box: Sequence[float]) -> Place:
    """VG-LLM's box: centre, size and angles, with R = Rz(a) Rx(b) Ry(c).

    A model's distances are guesses, so `surface` is what was measured in the centre's direction.
    """
    camera, pose = depth.camera, np.array(depth.camera.pose)
    x, y, z = upright_axes(camera) @ box[:3]
    point = pose[:3] @ [x, y, z, 1]
    a, b, c = box[6:] or (0, 0, 0)
    turn = pose[:3, :3] @ upright_axes(camera) @ _rotation(2, a) @ _rotation(0, b) @ _rotation(1, c)
    tilt = np.arctan2(turn[2, 1], np.hypot(turn[0, 1], turn[1, 1]))
    yaw = np.arctan2(-turn[0, 1], turn[1, 1])
    rest = (_rotation(2, yaw) @ _rotation(0, tilt)).T @ turn  # this holds in gimbal lock too
    angles = [float(yaw), float(tilt), float(np.arctan2(rest[0, 2], rest[0, 0]))]
    place = {"point": point.tolist(), "bbox_3d": [*point.tolist(), *box[3:6], *angles]}
    if z <= 0:
        return place
    try:
        pixel = list(map(float, pixels_of(camera, x / z, y / z)))
        return place | {"surface": locate_pixel(depth, pixel)["point"]}
    except InputError:
        return place


def _point(depth: Depth, u: np.ndarray, v: np.ndarray, z: np.ndarray) -> np.ndarray:
    point = depth.world(u, v, z)
    if np.isnan(point).any():
        raise InputError("that place lies beyond what the lens's model covers")
    return point


def _grid(*corners: np.ndarray) -> list[np.ndarray]:
    return list(np.meshgrid(*np.linspace(corners[:2], corners[2:], SAMPLES).T))


def _middle(readings: np.ndarray, where: str) -> np.ndarray:
    """The median, which is always a depth that was measured."""
    if np.isnan(readings).all():
        raise InputError(f"no depth was measured {where}")
    return np.nanquantile(readings, 0.5, method="lower")


def _rotation(axis: int, angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.roll([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], (axis, axis), (0, 1))
