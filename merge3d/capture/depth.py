"""A depth image with its camera: from places in the view to places in the world."""

import io
import math
from dataclasses import dataclass
from typing import IO, Self

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from merge3d.capture.cameras import Camera
from merge3d.errors import InputError
from merge3d.media.headers import is_deep

CLOUD = 72, 96  # rows and columns of points that stand for a view
MAX_PIXELS = 2**25
PIXEL_BYTES, HEADER_BYTES = 8, 2**20  # what a depth file may take
FARTHEST = 1e4  # metres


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


def open_depth(file: IO[bytes]) -> Image.Image:
    """Its header is checked before anything else is read."""
    nbytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    is_array = file.read(6) == npy.MAGIC_PREFIX  # as nerfstudio's captures may have it
    file.seek(0)
    if is_array:
        _check_size(_array_pixels(file), nbytes)
        file.seek(0)
        return Image.fromarray(np.load(file).squeeze().astype(np.float32))
    try:
        image = Image.open(file, formats=("PNG", "PPM", "TIFF"))
    except Image.UnidentifiedImageError:
        raise InputError("it is not a 16-bit PNG") from None
    if not is_deep(image):
        raise InputError(f"it must be 16-bit grey, not {image.mode}: this is a picture of depth")
    _check_size(image.width * image.height, nbytes)
    return image


def _array_pixels(file: IO[bytes]) -> int:
    start = io.BytesIO(file.read(HEADER_BYTES))  # a header states its own length, which may be huge
    first_version = npy.read_magic(start) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(start)
    if dtype.kind not in "fiu" or min(shape, default=0) < 1:
        raise InputError(f"its array must hold numbers, not {list(shape)} of {dtype.name}")
    return math.prod(shape)


def _check_size(pixels: int, nbytes: int) -> None:
    if pixels > MAX_PIXELS:
        raise InputError(f"it is too large; the limit is {MAX_PIXELS:,} pixels")
    if nbytes > PIXEL_BYTES * pixels + HEADER_BYTES:
        raise InputError(f"its file is too large for {pixels:,} pixels: {nbytes:,} bytes")
