"""A depth image with its camera: from places in the view to places in the world."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from merge3d.capture.cameras import Camera
from merge3d.errors import InputError
from merge3d.media.headers import is_deep

CLOUD = 72, 96  # rows and columns of points that stand for a view
MAX_PIXELS = 2**25
FARTHEST = 1e4  # metres


@dataclass(frozen=True)
class Depth:
    metres: np.ndarray  # [h, w] along the optical axis, NaN where unknown
    camera: Camera
    size: tuple[int, int]  # of the colour frame that the intrinsics refer to

    @classmethod
    def read(cls, content: bytes, camera: Camera, upright: tuple[int, int]) -> Self:
        """0 is unknown, and so is 65,535, as 7-Scenes has it."""
        image = open_depth(content)
        values = np.asarray(image, np.float32)
        metres = values * np.float32(camera.depth_scale)
        known = (metres > 0) & (metres < FARTHEST) & (values != 2**16 - 1)
        size = (upright[1], upright[0]) if camera.turn > 4 else upright
        return cls(np.where(known, metres, np.float32("nan")), camera, size)

    def pixels(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Shares of the upright view's width and height, as the camera's pixels."""
        turn = self.camera.turn
        x, y = (y, x) if turn > 4 else (x, y)
        x, y = 1 - x if turn in (2, 3, 7, 8) else x, 1 - y if turn in (3, 4, 6, 7) else y
        return x * self.size[0] - 0.5, y * self.size[1] - 0.5

    def at(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """The nearest reading. A blend of two would float between an edge and what is behind it."""
        column, row = (
            np.clip((pixel + 0.5) * own / side, 0, own - 1).astype(int)
            for pixel, own, side in zip((u, v), self.metres.shape[::-1], self.size, strict=True)
        )
        return self.metres[row, column]

    def world(self, u: np.ndarray, v: np.ndarray, z: np.ndarray) -> np.ndarray:
        """[..., 3], in float64, since a map's origin can be far away."""
        camera, pose = self.camera, np.array(self.camera.pose)
        local = (u - camera.cx) * z / camera.fx, (v - camera.cy) * z / camera.fy, z
        return np.stack(np.broadcast_arrays(*local), axis=-1) @ pose[:3, :3].T + pose[:3, 3]

    def cloud(self) -> np.ndarray:
        """World points on an even grid over the upright view, with NaN where unknown."""
        y, x = np.meshgrid(*((np.arange(n) + 0.5) / n for n in CLOUD), indexing="ij")
        u, v = self.pixels(x, y)
        return self.world(u, v, self.at(u, v))


def open_depth(content: bytes) -> Image.Image:
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):  # as nerfstudio's captures may have it
            image = Image.fromarray(np.load(io.BytesIO(content)).squeeze().astype(np.float32))
        else:
            image = Image.open(io.BytesIO(content), formats=("PNG", "PPM", "TIFF"))
    except Image.UnidentifiedImageError:
        raise InputError("it is not a 16-bit PNG") from None
    if not is_deep(image):
        raise InputError(f"it must be 16-bit grey, not {image.mode}: this is a picture of depth")
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"it is too large; the limit is {MAX_PIXELS:,} pixels")
    return image
