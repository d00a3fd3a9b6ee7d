"""Between a camera's pixels and its rays (x, y, 1), in OpenCV's models of a lens."""

import numpy as np

from merge3d.capture.cameras import COEFFICIENTS, Camera

Pair = tuple[np.ndarray, np.ndarray]
STEPS = 30  # to undo a distortion, which has no closed form
WIDEST = np.radians(88)  # off the axis. Depth along the axis says nothing about rays beyond it


def pixels_of(camera: Camera, x: np.ndarray, y: np.ndarray) -> Pair:
    if camera.fisheye:
        radius = np.maximum(np.hypot(x, y), 1e-9)
        angle = np.arctan(radius)
        bend = angle * _fisheye_gain(camera, angle) / radius
        x, y = x * bend, y * bend
    elif camera.distortion:
        gain, (right, down) = _brown(camera, x, y)
        x, y = x * gain + right, y * gain + down
    return camera.cx + camera.fx * x, camera.cy + camera.fy * y


def rays_of(camera: Camera, u: np.ndarray, v: np.ndarray) -> Pair:
    """NaN where the lens's model gives no ray in front of the camera."""
    x, y = (u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy
    if not (camera.fisheye or camera.distortion):
        return x, y
    with np.errstate(all="ignore"):
        x, y = (_undo_fisheye if camera.fisheye else _undo_brown)(camera, x, y)
        back_u, back_v = pixels_of(camera, x, y)
        found = np.hypot(back_u - u, back_v - v) < 0.5
    return np.where(found, x, np.nan), np.where(found, y, np.nan)


def _undo_fisheye(camera: Camera, x: np.ndarray, y: np.ndarray) -> Pair:
    angle = bent = np.maximum(np.hypot(x, y), 1e-9)
    for _ in range(STEPS):
        angle = (angle + bent / _fisheye_gain(camera, angle)) / 2
    stretch = np.tan(np.minimum(angle, WIDEST)) / bent
    return x * stretch, y * stretch


def _undo_brown(camera: Camera, bent_x: np.ndarray, bent_y: np.ndarray) -> Pair:
    x, y = bent_x, bent_y
    for _ in range(STEPS):
        gain, (right, down) = _brown(camera, x, y)
        x, y = (bent_x - right) / gain, (bent_y - down) / gain
    return x, y


def _fisheye_gain(camera: Camera, angle: np.ndarray) -> np.ndarray:
    k1, k2, _, _, k3, k4, _, _ = _coefficients(camera)
    return np.polyval([k4, k3, k2, k1, 1], angle**2)


def _brown(camera: Camera, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, Pair]:
    """The radial gain, and the tangential shift."""
    k1, k2, p1, p2, k3, k4, k5, k6 = _coefficients(camera)
    square = x * x + y * y
    gain = np.polyval([k3, k2, k1, 1], square) / np.polyval([k6, k5, k4, 1], square)
    right = 2 * p1 * x * y + p2 * (square + 2 * x * x)
    down = 2 * p2 * x * y + p1 * (square + 2 * y * y)
    return gain, (right, down)


def _coefficients(camera: Camera) -> list[float]:
    return [(camera.distortion or {}).get(name, 0) for name in COEFFICIENTS]
