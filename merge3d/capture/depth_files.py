"""A depth file to an image of its numbers: PNG, PGM, TIFF, EXR or NumPy's."""

import io
import math
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from merge3d.errors import InputError
from merge3d.media.headers import is_deep

MAX_PIXELS = 2**25
PIXEL_BYTES, HEADER_BYTES = 16, 2**20  # what a depth file may take
EXR_MAGIC = b"\x76\x2f\x31\x01"
EXR_CHANNELS = "Z", "R", "Y", "V"  # the first of these holds the depth


def open_depth(file: IO[bytes]) -> Image.Image:
    """Its header is checked before anything else is read."""
    nbytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(len(npy.MAGIC_PREFIX))
    file.seek(0)
    if start.startswith(EXR_MAGIC):
        return _open_exr(file, nbytes)
    if start == npy.MAGIC_PREFIX:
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


def suffix_of(content: bytes) -> str:
    """Of a depth file that has been read before."""
    starts = {b"\x89PNG": ".png", EXR_MAGIC: ".exr", npy.MAGIC_PREFIX: ".npy", b"P": ".pgm"}
    return next((end for start, end in starts.items() if content.startswith(start)), ".tif")


def _open_exr(file: IO[bytes], nbytes: int) -> Image.Image:
    import OpenEXR  # which few captures need

    parts = OpenEXR.File(io.BytesIO(file.read(HEADER_BYTES)), header_only=True).parts
    header = parts[0].header
    if len(parts) > 1 or len(header["channels"]) > 4 or "deep" in header["type"].name:
        raise InputError("an EXR must be one flat image, of four channels at most")
    first, last = np.array(header["dataWindow"], np.int64)
    _check_size(math.prod((last - first + 1).tolist()), nbytes)
    file.seek(0)
    read = OpenEXR.File(io.BytesIO(file.read()), separate_channels=True)
    if not read.parts:
        raise InputError("the EXR is damaged")
    channels = read.channels()
    name = next((name for name in EXR_CHANNELS if name in channels), min(channels))
    return Image.fromarray(channels[name].pixels.astype(np.float32))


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
