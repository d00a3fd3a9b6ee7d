"""A pixel or a box in one frame, as a place in the world."""

from collections.abc import Sequence

import numpy as np

from merge3d.capture.depth import Depth
from merge3d.capture.gravity import upright_axes
from merge3d.capture.lens import pixels_of
from merge3d.capture.shapes import Shape3D, thinned
from merge3d.capture.surfaces import level_axes, surface_in
from merge3d.errors import InputError
from merge3d.rotations import angles_of, rotation_of

Place = dict[str, list[float]]
HOLE = 0.01  # of the view's side: how far a pixel with no depth may borrow its neighbours'
SAMPLES = 65  # along each side of that neighbourhood
ON_SURFACE = 0.02  # metres


def locate_pixel(depth: Depth, pixel: Sequence[float]) -> Place:
    u, v = map(np.array, pixel)
    if not (-0.5 <= u <= depth.size[0] and -0.5 <= v <= depth.size[1]):
        raise InputError(f"the pixel is outside the frame's {depth.size[0]}x{depth.size[1]}")
    if np.isnan(z := depth.at(u, v)):
        reach = HOLE * max(depth.size)
        z = _middle(depth.at(*_grid(u - reach, v - reach, u + reach, v + reach)), "at that pixel")
    return {"point": _point(depth, u, v, z).tolist()}


def locate_box(depth: Depth, box: Sequence[float], up: list[float] | None) -> Place:
    """The point is on the thing's visible surface. The box is upright, and bounds that surface."""
    low, high = np.sort(np.reshape(box, (2, 2)), axis=0)
    if (high < -0.5).any() or (low > depth.size).any():
        raise InputError(f"the box is outside the frame's {depth.size[0]}x{depth.size[1]}")
    low, high = (np.clip(corner, -0.5, np.subtract(depth.size, 0.5)) for corner in (low, high))
    axes = level_axes(up)
    surface = surface_in(depth, np.concatenate([low, high]), axes)
    if surface is None:
        raise InputError("no depth was measured in that box")
    pose = np.array(depth.camera.pose)
    ahead = (surface.points @ axes - pose[:3, 3]) @ pose[:3, 2]
    u, v = (low + high) / 2
    z = depth.at(u, v)
    if not np.abs(ahead - z).min() < ON_SURFACE:  # the middle has a hole, or shows something else
        z = _middle(ahead, "in that box")
    shape = Shape3D.around(thinned(surface.points), surface.base)
    return {"point": _point(depth, u, v, z).tolist(), "bbox_3d": shape.in_world(axes)}


def locate_box_3d(depth: Depth, box: Sequence[float], axes: str = "ZXY") -> Place:
    """A model's box in the frame's camera: its centre, its size, and angles about these `axes`.

    A model's distances are guesses, so `surface` is what was measured in the centre's direction.
    """
    camera, pose = depth.camera, np.array(depth.camera.pose)
    x, y, z = upright_axes(camera) @ box[:3]
    point = pose[:3] @ [x, y, z, 1]
    a, b, c = box[6:] or (0, 0, 0)
    turn = pose[:3, :3] @ upright_axes(camera) @ rotation_of(a, b, c, axes)
    place = {"point": point.tolist(), "bbox_3d": [*point.tolist(), *box[3:6], *angles_of(turn)]}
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
