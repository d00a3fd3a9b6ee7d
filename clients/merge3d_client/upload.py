"""A scene's frames as the files of a multipart request."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image

from merge3d.errors import InputError
from merge3d.media.files import scene_files
from merge3d.media.headers import orientation

Progress = Callable[[int, int], None]
"""Called with the bytes sent so far and their total."""
_BYTES = bytes | bytearray | memoryview


class Upload:
    """Files stay on disk and are read again for a fresh upload. The rest is copied at once."""

    def __init__(self, frames: Any, progress: Progress | None = None) -> None:
        single = isinstance(frames, str | os.PathLike | _BYTES | Image.Image)
        single |= hasattr(frames, "read")
        items: Iterable[Any] = [frames] if single or getattr(frames, "ndim", 0) == 3 else frames
        self._items = [part for item in items for part in _parts(item)]
        if not self._items:
            raise InputError("a scene needs at least one frame")
        self._progress = progress

    @contextmanager
    def files(self) -> Iterator[list[tuple[str, tuple[str, IO[bytes]]]]]:
        sizes = [len(x) if isinstance(x, bytes) else x.stat().st_size for x in self._items]
        with ExitStack() as stack:
            files: list[tuple[str, tuple[str, IO[bytes]]]] = []
            for index, item in enumerate(self._items):
                raw = io.BytesIO(item) if isinstance(item, bytes) else io.FileIO(item)
                file = _Watched(raw, sum(sizes[:index]), sum(sizes), self._progress)
                name = getattr(item, "name", f"frame-{index}")
                files.append(("frames", (name, stack.enter_context(file))))
            yield files


def _parts(item: Any) -> list[Path] | list[bytes]:
    if isinstance(item, str | os.PathLike):
        return scene_files(item)
    if isinstance(item, io.TextIOBase):
        raise InputError('a file must be opened in binary mode, "rb"')
    if hasattr(item, "read"):
        if hasattr(item, "seekable") and item.seekable():
            item.seek(0)  # a buffer that was just written stands at its end
        return [item.read()]
    if isinstance(item, _BYTES):
        return [bytes(item)]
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
    return [file.getvalue()]


class _Watched(io.BufferedReader):
    def __init__(self, raw: Any, before: int, total: int, progress: Progress | None) -> None:
        super().__init__(raw)
        self._before, self._total, self._progress = before, total, progress

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if self._progress:
            self._progress(self._before + self.tell(), self._total)
        return chunk
