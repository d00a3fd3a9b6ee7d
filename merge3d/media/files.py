"""Which files make up a scene."""

import io
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from merge3d.errors import InputError, InputWarning
from merge3d.media.headers import is_deep

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_MAY_BE_DEEP = {".pfm", ".pgm", ".png", ".pnm", ".tif", ".tiff"}
IMAGE_SUFFIXES = _MAY_BE_DEEP | {
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jif"),
    *(".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".ppm", ".webp"),
}
VIDEO_SUFFIXES = {
    *(".3gp", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
}
NAMED_IN_A_WARNING = 5


def lazy(path: Path) -> io.BufferedReader:
    """A file that is open only during a read. A capture has more than a process may hold open."""
    return io.BufferedReader(LazyFile(path))


class LazyFile(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._path, self._at = path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = self._path.stat().st_size if whence == io.SEEK_END else whence * self._at
        self._at = start + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._at)
            count = file.readinto(buffer) or 0
        self._at += count
        return count

    def readall(self) -> bytes:
        return self.read(self._path.stat().st_size) or b""


def scene_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Files as given, and each folder's images in natural order (frame2 before frame10)."""
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        files += _folder(path) if path.is_dir() else [path]
    return files


def label(index: int, names: list[str]) -> str:
    """How an error names one of a request's files."""
    name = f" ({names[index]:.100})" if names[index] else ""
    return f"frame {index + 1} of {len(names)}{name}"


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items from first to last, at the truncated indices that VG-LLM samples."""
    if len(items) <= count:
        return list(items)
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def _folder(folder: Path) -> list[Path]:
    entries = sorted((path for path in folder.iterdir() if path.name[0] != "."), key=natural)
    images = [p for p in entries if p.suffix.lower() in IMAGE_SUFFIXES and p.is_file()]
    if not images:
        raise InputError(f"{folder} holds no images")
    numbers = {_numbers(path) for path in images if "depth" not in path.name.lower()}
    # A folder of nothing but deep grey is a thermal or scientific camera's.
    views = [path for path in images if not _is_depth(path, numbers)] or images
    for reason, among, kept in ("not images", entries, images), ("depth", images, views):
        if names := [path.name for path in sorted({*among} - {*kept}, key=natural)]:
            more = len(names) - NAMED_IN_A_WARNING
            listed = ", ".join(names[:NAMED_IN_A_WARNING]) + (more > 0) * f" and {more} more"
            warnings.warn(f"skipped in {folder} as {reason}: {listed}", InputWarning, stacklevel=3)
    return views


def _is_depth(path: Path, view_numbers: set[tuple[str, ...]]) -> bool:
    """Deep grey, or named as the depth of a view with the same number."""
    if "depth" in path.name.lower() and _numbers(path) and _numbers(path) in view_numbers:
        return True
    if path.suffix.lower() in _MAY_BE_DEEP:
        # The reader names a file that is damaged or too large.
        with suppress(Exception), Image.open(path, formats=("PNG", "TIFF", "PPM")) as image:
            return is_deep(image) or (image.mode == "L" and "depth" in path.name.lower())
    return False


def _numbers(path: Path) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", path.stem))


def natural(path: Path) -> tuple[list[Decimal | str], str]:
    # Timestamps such as 1305.25.png and 1305.175.png compare as the decimals that they are.
    parts = re.split(r"(\d+(?:\.\d+)?)", path.stem.casefold())
    return [Decimal(part) if i % 2 else part for i, part in enumerate(parts)], path.name
