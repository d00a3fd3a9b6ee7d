"""Image messages to the contents of image files."""

import io
import struct
from typing import Any

import numpy as np
from PIL import Image

from merge3d.capture.sent import JPEG_QUALITY
from merge3d.errors import InputError

_MODES = {  # Pillow's mode, and its name for the message's bytes
    "rgb8": ("RGB", "RGB"),
    "bgr8": ("RGB", "BGR"),
    "8UC3": ("RGB", "BGR"),
    "rgba8": ("RGB", "RGBX"),
    "bgra8": ("RGB", "BGRX"),
    "8UC4": ("RGB", "BGRX"),
    "mono8": ("L", "L"),
    "8UC1": ("L", "L"),
}
_LUMA_PLACE = {"yuv422": 1, "uyvy": 1, "yuv422_yuy2": 0, "yuyv": 0}  # in each pair of bytes
_DEEP = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
_DEPTH_HEADER = struct.Struct("<iff")  # of compressedDepth: its kind, and two numbers for floats


def encoding_of(message: Any) -> str:
    return message.encoding if hasattr(message, "encoding") else message.format.partition(";")[0]


def is_depth(topic: str, message: Any) -> bool:
    """Infrared and thermal cameras also send 16 bits."""
    names = set(topic.lower().split("/"))
    if "confidence" in topic or names & {"ir", "infra", "infra1", "infra2", "thermal"}:
        return False
    encoding = encoding_of(message)
    return encoding in _DEEP and (encoding != "mono16" or "depth" in topic.lower())


def colour_file(message: Any) -> io.BytesIO:
    if not hasattr(message, "encoding"):
        return io.BytesIO(message.data)
    encoding, size = message.encoding, (message.width, message.height)
    if encoding in _MODES:
        mode, order = _MODES[encoding]
        image = Image.frombytes(mode, size, message.data, "raw", order, message.step)
    elif encoding in _LUMA_PLACE:
        image = _from_yuv(_rows(message, "u2").view(np.uint8), _LUMA_PLACE[encoding])
    elif encoding.startswith("bayer_") and encoding.endswith("8"):
        image = _from_bayer(_rows(message, "u1"), encoding.removeprefix("bayer_")[:4])
    elif encoding in _DEEP:
        return _png(_rows(message, _DEEP[encoding]))
    else:
        raise InputError(f"images in the encoding {encoding:.20} cannot be read")
    image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return file


def depth_file(message: Any, keep_unit: bool) -> io.BytesIO:
    """In millimetres, unless `keep_unit`. ROS has whole numbers in those, and floats in metres."""
    encoding = encoding_of(message)
    if encoding not in _DEEP or "rvl" in getattr(message, "format", ""):
        raise InputError(f"depth in {getattr(message, 'format', encoding):.40} cannot be read")
    if hasattr(message, "encoding"):
        values = _rows(message, _DEEP[encoding])
    else:
        content = message.data.tobytes()
        file = io.BytesIO(content[content.index(b"\x89PNG") :])
        if encoding != "32FC1":
            return file
        _, scale, offset = _DEPTH_HEADER.unpack_from(content)
        inverse = np.asarray(Image.open(file, formats=["PNG"]), np.float32)
        values = np.where(inverse > 0, scale / np.maximum(inverse - offset, 1e-9), 0)
    if values.dtype.kind != "f":
        return _png(values)
    if keep_unit:
        np.save(file := io.BytesIO(), values.astype(np.float32))
        return file
    return _png(np.where((values > 0) & (values < 65.5), values, 0) * 1000 + 0.5)


def _rows(message: Any, kind: str) -> np.ndarray:
    """Rows may be padded."""
    dtype = np.dtype(kind).newbyteorder(">" if message.is_bigendian else "<")
    rows = message.data.reshape(message.height, message.step)
    return np.ascontiguousarray(rows[:, : message.width * dtype.itemsize]).view(dtype)


def _png(values: np.ndarray) -> io.BytesIO:
    Image.fromarray(values.astype(np.uint16)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file


def _from_yuv(rows: np.ndarray, luma: int) -> Image.Image:
    blue, red = (rows[:, start - luma :: 4].repeat(2, axis=1) for start in (1, 3))
    planes = [Image.fromarray(plane) for plane in (rows[:, luma::2], blue, red)]
    return Image.merge("YCbCr", planes)


def _from_bayer(rows: np.ndarray, pattern: str) -> Image.Image:
    places = (divmod(pattern.index(colour), 2) for colour in "rgb")
    planes = [Image.fromarray(rows[y::2, x::2]).resize(rows.shape[::-1]) for y, x in places]
    return Image.merge("RGB", planes)
