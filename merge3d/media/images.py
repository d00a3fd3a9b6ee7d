"""An image file to upright 8-bit RGB."""

import math
from typing import IO

import numpy as np
from PIL import Image, ImageOps
from pillow_heif import register_heif_opener

register_heif_opener()

# Pillow knows many more, and some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF", "GIF", "PPM")
# A large JPEG is decoded at 1/2, 1/4 or 1/8 size while its long side stays above this: three
# times what an encoder sees.
DRAFT_SIDE = 1536


def open_image(file: IO[bytes]) -> Image.Image:
    """Read the header only."""
    return Image.open(file, formats=FORMATS)


def to_rgb(image: Image.Image) -> Image.Image:
    """Decode. Transparency goes on white, as VG-LLM's authors have it."""
    scale = DRAFT_SIDE / max(image.size)
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        values = values * 255 + 0.5 if image.mode == "F" else values >> 8
        image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        front = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), front)
    return image if image.mode == "RGB" else image.convert("RGB")
