"""Real frames as files that no server has seen. What the fast setting does depends on content."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from merge3d.media.files import scene_files
from tests.support.samples import CAMERA, encode, video

SMALL = 640, 480


class Footage:
    def __init__(self, folder: Path, stride: int) -> None:
        self._frames, self._stride = scene_files(folder), stride
        self._seeds = count()

    def files(self, kind: str, frames: int, take: int = 0, pixels: float = 1) -> list[bytes]:
        """640x480 PNGs or small JPEGs, 12-megapixel JPEGs, or one video of 640x480.

        The video lasts half a second for each of the `frames`, which is how Qwen3-VL samples one.

        Each `take` starts elsewhere. The frames have that share of those `pixels`.
        """
        stride = max(1, min(self._stride, len(self._frames) // frames))
        start = 37 * take % max(1, len(self._frames) - stride * (frames - 1))
        paths = (self._frames * frames)[start::stride][:frames]
        width, height = (2 * round(side * pixels**0.5 / 2) for side in SMALL)
        with ThreadPoolExecutor() as pool:
            if kind == "JPEG":
                return list(pool.map(self._photo, paths))
            images = list(pool.map(self._unseen, paths, [(width, height)] * frames))
            if kind == "video":
                length = -(-25 * frames // 2)
                clip = [images[index * frames // length] for index in range(length)]
                return [video(clip, preset="veryfast", g="50")]
            form: Any = (
                {"format": "JPEG", "quality": 90} if kind != "PNG" else {"compress_level": 3}
            )
            return list(pool.map(lambda image: encode(image, **form), images))

    def _photo(self, path: Path) -> bytes:
        larger = self._unseen(path, SMALL).resize(CAMERA, Image.Resampling.BILINEAR)
        return encode(larger, "JPEG", quality=92)

    def _unseen(self, path: Path, size: tuple[int, int]) -> Image.Image:
        pixels = np.asarray(Image.open(path).convert("RGB").resize(size))
        noise = np.random.default_rng(next(self._seeds)).integers(-1, 2, pixels.shape, np.int16)
        return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
