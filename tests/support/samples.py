"""Files and request parts to send."""

import base64
import io
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from examples.room import view

VIEWS = 8
CAMERA = 4032, 3024
CLIP_SIZE, CLIP_FRAMES = (1280, 720), 250

_seeds = count()


def encode(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def video(
    images: Sequence[Image.Image],
    format: str = "mp4",
    codec: str = "libx264",
    times: Iterable[int] | None = None,
    rotation: int = 0,
    **options: str,
) -> bytes:
    """A clip at 25 frames a second, or with the given times in 25ths of a second."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream: Any = container.add_stream(codec, rate=25, options={"g": "12", **options})
        codec_context = stream.codec_context
        codec_context.width, codec_context.height = images[0].size
        codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for time, image in zip(times or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def part(source: str | bytes | Path, kind: str = "image_url", mime: str = "image/png") -> Any:
    """A content part for a path, a file's bytes or a URL."""
    if not isinstance(source, str):
        content = source if isinstance(source, bytes) else source.read_bytes()
        source = f"data:{mime};base64,{base64.b64encode(content).decode()}"
    return {"type": kind, kind: {"url": source}}


def unseen_frame(size: tuple[int, int] = (640, 480)) -> Image.Image:
    """A view of the example room, with sensor noise that this process has not used before."""
    seed = next(_seeds)
    noise = np.random.default_rng(seed).integers(-3, 4, (size[1], size[0], 3), dtype=np.int16)
    pixels = np.asarray(_view(seed % VIEWS).resize(size)) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def unseen_files(kind: str, frames: int, size: tuple[int, int] = (640, 480)) -> list[bytes]:
    """`frames` PNGs of `size`, as many 12-megapixel JPEGs, or one 10-second 720p video."""
    if kind == "video":
        wide = unseen_frame((CLIP_SIZE[0] + 2 * CLIP_FRAMES, CLIP_SIZE[1]))
        pan = [wide.crop((2 * i, 0, 2 * i + CLIP_SIZE[0], wide.height)) for i in range(CLIP_FRAMES)]
        return [video(pan, preset="veryfast", g="50")]
    if kind == "JPEG":
        return [encode(unseen_frame(CAMERA), "JPEG", quality=92) for _ in range(frames)]
    return [encode(unseen_frame(size), compress_level=3) for _ in range(frames)]


@cache
def _view(index: int) -> Image.Image:
    return view(1.4 * index / VIEWS - 0.7)
