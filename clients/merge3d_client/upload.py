"""A scene's frames, depth and cameras as the files of a multipart request."""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import ExifTags, Image

from merge3d.capture.cameras import check_count, checked, parse_cameras, to_json
from merge3d.capture.formats import read_files
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.media.files import LazyFile, scene_files
from merge3d.media.headers import orientation

Progress = Callable[[int, int], None]
"""Called with the bytes sent so far and their total."""
_BYTES = bytes | bytearray | memoryview


class FormFile(NamedTuple):
    name: str
    content: Path | bytes

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size


class Upload:
    """Files stay on disk and are read again for a fresh upload. The rest is copied at once."""

    def __init__(
        self,
        frames: Any,
        progress: Progress | None = None,
        depths: Any = None,
        cameras: Any = None,
        times: Any = None,
        only_new: bool = False,
    ) -> None:
        self.only_new = only_new  # the server leaves out the frames that its scene has already
        found: list[tuple[FormFile, Any, Any]] = []
        for item in _items(frames, ndim=3):
            if isinstance(item, str | os.PathLike | SentFile):
                found += [(_file(v.picture), v.depth, v.camera) for v in read_files([item])]
            else:
                found.append((_part(item, ""), None, None))
        if not found:
            raise InputError("a scene needs at least one frame")
        self.names = [part.name or f"frame-{i}" for i, (part, _, _) in enumerate(found)]
        self._progress = progress
        self._parts = [("frames", part) for part, _, _ in found]
        self.times = None  # as the form's field
        if times is not None:
            seconds = [float(time) for time in (times if isinstance(times, Iterable) else [times])]
            check_count("times", len(seconds), self.names)
            self.times = json.dumps(seconds)
        if (depths is None) != (cameras is None):
            raise InputError("depths and cameras go together: give both, or neither")
        if cameras is not None:
            parsed = parse_cameras(_json(cameras, len(found)), self.names)
            depths = [x for item in _items(depths, ndim=2) for x in _expanded(item)]
            check_count("depths", len(depths), self.names)
        elif any(depths := [depth for _, depth, _ in found]):
            parsed = checked([camera for _, _, camera in found], self.names)
        else:
            return
        pairs = zip(depths, parsed, strict=True)
        self._parts += [("depths", _depth(depth, camera.depth_scale)) for depth, camera in pairs]
        self._parts.append(
            ("cameras", FormFile("cameras.json", json.dumps(to_json(parsed)).encode()))
        )

    def check(self, limits: Mapping[str, Any], stored: int = 0) -> None:
        """Against the server's `/v1/limits`, for a scene that has `stored` frames already."""
        count = len(self.names) + (0 if self.only_new else stored)
        if count > (most := limits["max_scene_frames"]):
            raise InputError(f"the scene would have {count} frames; the server's limit is {most}")
        megabytes, most = sum(part.size for _, part in self._parts) / 2**20, limits["max_body_mb"]
        if megabytes > most:
            raise InputError(f"the files are {megabytes:.1f} MB; the server's limit is {most} MB")

    @contextmanager
    def files(self, first: int = 0) -> Iterator[list[tuple[str, tuple[str, IO[bytes]]]]]:
        """Frames with no name of their own are numbered by their place, from `first`."""
        *starts, total = [0, *accumulate(part.size for _, part in self._parts)]
        with ExitStack() as stack:
            files: list[tuple[str, tuple[str, IO[bytes]]]] = []
            for start, (field, (name, content)) in zip(starts, self._parts, strict=True):
                raw = io.BytesIO(content) if isinstance(content, bytes) else LazyFile(content)
                file = stack.enter_context(_Watched(raw, start, total, self._progress))
                name = name or f"frame-{first + len(files)}"
                files.append((field, (name.encode(errors="replace").decode(), file)))
            yield files


def _items(given: Any, ndim: int) -> Iterable[Any]:
    single = isinstance(given, str | os.PathLike | _BYTES | Image.Image) or hasattr(given, "read")
    return [given] if single or getattr(given, "ndim", 0) == ndim else given


def _expanded(item: Any) -> list[Any]:
    return scene_files(item) if isinstance(item, str | os.PathLike) else [item]


def _file(path: Path) -> FormFile:
    return FormFile(path.name, path)


def _json(cameras: Any, frames: int) -> bytes:
    """A file, or a mapping that may hold arrays. A lone frame's pose needs no list around it."""
    if isinstance(cameras, str | os.PathLike):
        return Path(cameras).read_bytes()
    values = json.loads(json.dumps(cameras, default=lambda array: array.tolist()))
    match values:
        case {"camera_to_world": [[float() | int(), *_], *_] as pose} if frames == 1:
            values["camera_to_world"] = [pose]
    return json.dumps(values).encode()


def _depth(item: Any, scale: float) -> FormFile:
    """Whole numbers are in units of `scale`, and floats in metres. None is no reading at all."""
    if isinstance(item, Path):
        return _file(item)
    if hasattr(item, "ndim"):
        if item.ndim != 2 or item.dtype.kind not in "fiu" or item.dtype.itemsize < 2:
            raise InputError("a depth array must be [height, width], in uint16 or in float metres")
        units = (item / scale).round() if item.dtype.kind == "f" else item.copy()
        units[~((units > 0) & (units < 2**16))] = 0
        item = Image.fromarray(units.astype("uint16"))
    return _part(Image.new("I;16", (1, 1)) if item is None else item, "depth.png")


def _part(item: Any, name: str) -> FormFile:
    if isinstance(item, io.TextIOBase):
        raise InputError('a file must be opened in binary mode, "rb"')
    if hasattr(item, "read"):
        if hasattr(item, "seekable") and item.seekable():
            item.seek(0)  # a buffer that was just written stands at its end
        path = getattr(item, "name", None)
        return FormFile(Path(path).name if isinstance(path, str) else name, item.read())
    if isinstance(item, _BYTES):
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


class _Watched(io.BufferedReader):
    def __init__(self, raw: Any, before: int, total: int, progress: Progress | None) -> None:
        super().__init__(raw, buffer_size=1)
        self._before, self._total, self._progress = before, total, progress

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if self._progress:
            self._progress(self._before + self.tell(), self._total)
        return chunk
