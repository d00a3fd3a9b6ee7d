"""A depth image with its camera: from places in the view to places in the world."""

import io
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from merge3d.capture.cameras import Camera
from merge3d.capture.depth_files import open_depth
from merge3d.capture.lens import pixels_of, rays_of

CLOUD = 72, 96  # rows and columns of points that stand for a view
COARSE = 24, 32  # and of the depth image by which views are checked against each other
FARTHEST = 1e4  # metres
FIRST_GUESS, REGISTERING_STEPS = 2.0, 3  # metres; each step corrects the last one's parallax


@dataclass(frozen=True)
class Depth:
    metres: np.ndarray  # [h, w] along the optical axis, NaN where unknown
    camera: Camera
    size: tuple[int, int]  # of the colour frame that the intrinsics refer to

    @classmethod
    def read(cls, content: bytes, camera: Camera, upright: tuple[int, int]) -> Self:
        """0 is unknown, and so is 65,535, as 7-Scenes has it."""
        image = open_depth(io.BytesIO(content))
        values = np.asarray(image, np.float32)
        metres = values * np.float32(camera.depth_scale)
        known = (metres > 0) & (metres < FARTHEST) & (values != 2**16 - 1)
        size = (upright[1], upright[0]) if camera.turn > 4 else upright
        return cls(np.where(known, metres, np.float32("nan")), camera, size)

    def pixels(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Shares of the upright view's width and height, as the camera's pixels."""
        upright = self.size[::-1] if self.camera.turn > 4 else self.size
        return stored_pixels(self.camera.turn, upright, x, y)

    def at(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """The nearest reading. A blend of two would float between an edge and what is behind it."""
        if self.camera.depth_camera:
            return self._registered(self.camera.depth_camera, u, v)
        height, width = self.metres.shape
        column = (u + 0.5) * width / self.size[0]
        row = (v + 0.5) * height / self.size[1]
        return self._cell(column, row)

    def world(self, u: np.ndarray, v: np.ndarray, z: np.ndarray) -> np.ndarray:
        """[..., 3], in float64, since a map's origin can be far away."""
        x, y = rays_of(self.camera, u, v)
        pose = np.array(self.camera.pose)
        local = np.stack(np.broadcast_arrays(x * z, y * z, z), axis=-1)
        return local @ pose[:3, :3].T + pose[:3, 3]

    def cloud(self) -> np.ndarray:
        """World points on an even grid over the upright view, with NaN where unknown."""
        u, v = self.pixels(*_shares(CLOUD))
        return self.world(u, v, self.at(u, v))

    def coarse(self) -> np.ndarray:
        """A small depth image, as a camera with the same intrinsics and no distortion sees it."""
        camera, (width, height) = self.camera, self.size
        across, down = _shares(COARSE)
        x = (across * width - 0.5 - camera.cx) / camera.fx
        y = (down * height - 0.5 - camera.cy) / camera.fy
        u, v = pixels_of(camera, x, y)
        inside = (u > -0.5) & (u < width) & (v > -0.5) & (v < height)
        return np.where(inside, self.at(u, v), np.nan).astype("<f2")

    def _cell(self, column: np.ndarray, row: np.ndarray) -> np.ndarray:
        height, width = self.metres.shape
        column = np.clip(np.nan_to_num(column), 0, width - 1).astype(int)
        row = np.clip(np.nan_to_num(row), 0, height - 1).astype(int)
        return self.metres[row, column]

    def _registered(self, sensor: dict[str, Any], u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Follow each colour pixel's ray to the point at which the other sensor measured it."""
        x, y = np.broadcast_arrays(*rays_of(self.camera, u, v))
        offset = np.array(sensor["depth_to_colour"])
        lens = Camera(**{key: value for key, value in sensor.items() if key in Camera._fields})
        turn, shift = offset[:3, :3], offset[:3, 3]
        rays = np.stack([x, y, np.ones_like(x)], axis=-1) @ turn  # in the sensor's axes
        start = -shift @ turn
        height, width = self.metres.shape
        z = np.full(x.shape, FIRST_GUESS)
        with np.errstate(all="ignore"):
            for _ in range(REGISTERING_STEPS):
                guess = np.where(np.isnan(z), FIRST_GUESS, z)
                right, down, ahead = (start[i] + rays[..., i] * guess for i in range(3))
                column, row = np.add(pixels_of(lens, right / ahead, down / ahead), 0.5)
                z = (self._cell(column, row) - start[2]) / rays[..., 2]
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        settled = np.abs(z - guess) < 0.05 * z  # not so where an edge hides it from the sensor
        return np.where(inside & settled, z, np.nan)


def stored_pixels(
    turn: int, upright: tuple[int, int], x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Shares of an upright view of that size, as pixels of the file before its `turn`."""
    (x, y), (width, height) = ((y, x), upright[::-1]) if turn > 4 else ((x, y), upright)
    x, y = 1 - x if turn in (2, 3, 7, 8) else x, 1 - y if turn in (3, 4, 6, 7) else y
    return x * width - 0.5, y * height - 0.5


def upright_shares(
    turn: int, upright: tuple[int, int], u: np.ndarray, v: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `stored_pixels`."""
    width, height = upright[::-1] if turn > 4 else upright
    x, y = (u + 0.5) / width, (v + 0.5) / height
    x, y = 1 - x if turn in (2, 3, 7, 8) else x, 1 - y if turn in (3, 4, 6, 7) else y
    return (y, x) if turn > 4 else (x, y)


@cache
def _shares(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The centres of a grid's cells, across and down."""
    rows, columns = shape
    across, down = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
    return across, down
