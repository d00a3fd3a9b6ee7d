"""Rotations as matrices, and as the three angles of a box."""

import numpy as np


def rotation(axis: int, angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.roll([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], (axis, axis), (0, 1))


def rotation_of(a: float, b: float, c: float, axes: str = "ZXY") -> np.ndarray:
    """Our boxes and VG-LLM's are ZXY in radians. Qwen3-VL's are xyz, in shares of a half turn."""
    if axes == "ZXY":
        return rotation(2, a) @ rotation(0, b) @ rotation(1, c)
    return rotation(2, c * np.pi) @ rotation(1, b * np.pi) @ rotation(0, a * np.pi)


def angles_of(turn: np.ndarray) -> list[float]:
    """a, b and c, for which it is Rz(a) Rx(b) Ry(c)."""
    tilt = np.arctan2(turn[2, 1], np.hypot(turn[0, 1], turn[1, 1]))
    yaw = np.arctan2(-turn[0, 1], turn[1, 1])
    rest = (rotation(2, yaw) @ rotation(0, tilt)).T @ turn  # this holds in gimbal lock too
    return [float(yaw), float(tilt), float(np.arctan2(rest[0, 2], rest[0, 0]))]
