"""Arrays, images and open files as the files of a form."""

import io
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from merge3d.capture.cameras import MILLIMETRES, Camera
from merge3d.errors import InputError
from merge3d.media.headers import orientation

BYTES = bytes | bytearray | memoryview
FARTHEST = 65.5  # metres that 16 bits of millimetres can hold


class FormFile(NamedTuple):
    name: str
    content: Path | bytes

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size


def cameras_json(cameras: Any, frames: int) -> bytes:
    """A file, or a mapping that may hold arrays. A lone frame's pose needs no list around it."""
    if isinstance(cameras, str | os.PathLike):
        return Path(cameras).read_bytes()
    values = json.loads(json.dumps(cameras, default=lambda array: array.tolist()))
    match values:
        case {"camera_to_world": [[float() | int(), *_], *_] as pose} if frames == 1:
            values["camera_to_world"] = [pose]
    return json.dumps(values).encode()


def depth_file(item: Any, camera: Camera) -> tuple[FormFile, Camera]:
    """An array's whole numbers are in units of `depth_scale`, and its floats in metres."""
    if isinstance(item, Path):
        return FormFile(item.name, item), camera
    if item is None:  # no reading at all
        item = Image.new("I;16", (1, 1))
    elif hasattr(item, "ndim"):
        if item.ndim != 2 or item.dtype.kind not in "fiu" or item.dtype.itemsize < 2:
            raise InputError("a depth array must be [height, width], in uint16 or in float metres")
        values = item.astype("float32")
        values[~((values > 0) & (values < float("inf")))] = 0
        if item.dtype.kind != "f":
            values = (values * (values < 2**16)).astype("uint16")
        elif values.max(initial=0) < FARTHEST:
            values = (values / MILLIMETRES).round().astype("uint16")
            camera = camera._replace(depth_scale=MILLIMETRES)
        else:
            camera = camera._replace(depth_scale=1)
        item = Image.fromarray(values)
    return form_file(item, "depth.png"), camera


def form_file(item: Any, name: str) -> FormFile:
    if isinstance(item, io.TextIOBase):
        raise InputError('a file must be opened in binary mode, "rb"')
    if hasattr(item, "read"):
        if hasattr(item, "seekable") and item.seekable():
            item.seek(0)  # a buffer that was just written stands at its end
        path = getattr(item, "name", None)
        return FormFile(Path(path).name if isinstance(path, str) else name, item.read())
    if isinstance(item, BYTES):
        return FormFile(name, bytes(item))
    if not isinstance(item, Image.Image):
        if str(getattr(item, "dtype", "")) != "uint8" or item.shape[2:] not in ((), (3,), (4,)):
            raise InputError("an array frame must be uint8 RGB, shaped [height, width, 3]")
        item = Image.fromarray(item)
    file, exif = io.BytesIO(), Image.Exif()
    item.load()
    exif[ExifTags.Base.Orientation] = orientation(item)
    image = item.convert("RGB") if item.mode in ("YCbCr", "HSV", "RGBX") else item
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    image.save(file, kind, compress_level=1, exif=exif, icc_profile=item.info.get("icc_profile"))
    return FormFile(name, file.getvalue())
