"""Which files make up a scene."""

import io
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from merge3d.errors import InputError, InputWarning
from merge3d.media.headers import is_deep

T = TypeVar("T")
Folder = TypeVar("Folder", bound=Any)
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
LAZY_BUFFER = 512  # bytes. Each of a capture's thousands of files has one
_MAP_WORD = re.compile(
    "depth|confidence|disparity|(?<![a-z])(conf|masks?|normals?|infrared)(?![a-z])", re.IGNORECASE
)


def lazy(path: Path, owner: object = None) -> io.BufferedReader:
    """A file that is open only during a read. A capture has more than a process may hold open."""
    return io.BufferedReader(LazyFile(path, owner), LAZY_BUFFER)


class LazyFile(io.RawIOBase):
    def __init__(self, path: Path, owner: object = None) -> None:
        """A temporary file lasts as long as its `owner`."""
        self._path, self._owner, self._at = path, owner, 0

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
        files += folder_images(path) if path.is_dir() else [path]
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


def warn(text: str) -> None:
    warnings.warn(text, InputWarning, stacklevel=2)


def some_names(names: Sequence[str], most: int = NAMED_IN_A_WARNING) -> str:
    more = len(names) - most
    return ", ".join(name[:100] for name in names[:most]) + (more > 0) * f" and {more} more"


def folder_images(folder: Folder, note: Callable[[str], None] = warn) -> list[Folder]:
    """The views among them, in natural order. The folder is a `Path`, or behaves as one."""
    entries = sorted((path for path in folder.iterdir() if path.name[0] != "."), key=natural)
    images = [p for p in entries if p.suffix.lower() in IMAGE_SUFFIXES and p.is_file()]
    if not images:
        raise InputError(f"{folder} holds no images")
    maps = _named_as_maps(images)
    # A folder of nothing but deep grey is a thermal or scientific camera's.
    views = [path for path in images if path not in maps and not _is_deep_grey(path)] or images
    for reason, among, kept in ("not images", entries, images), ("depth or masks", images, views):
        if names := [path.name for path in sorted({*among} - {*kept}, key=natural)]:
            note(f"skipped in {folder} as {reason}: {some_names(names)}")
    return views


def _named_as_maps(images: list[Folder]) -> set[Folder]:
    """Numbered, with a word such as "depth", and in a series or beside a view of that number."""
    marked = [path for path in images if _MAP_WORD.search(path.stem) and _numbers(path)]
    view_numbers = set(map(_numbers, set(images) - set(marked)))
    series = Counter(map(_letters, marked))
    return {p for p in marked if _numbers(p) in view_numbers or series[_letters(p)] > 1}


def _is_deep_grey(path: Any) -> bool:
    if path.suffix.lower() in _MAY_BE_DEEP:
        # The reader names a file that is damaged or too large.
        with suppress(Exception), path.open("rb") as file:
            image = Image.open(file, formats=("PNG", "TIFF", "PPM"))
            return is_deep(image) or (image.mode == "L" and "depth" in path.name.lower())
    return False


def _letters(path: Any) -> str:
    return re.sub(r"\d", "", path.name)


def _numbers(path: Any) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", path.stem))


def natural(path: Any) -> tuple[list[Decimal | str], str]:
    # Timestamps such as 1305.25.png and 1305.175.png compare as the decimals that they are.
    parts = re.split(r"(\d+(?:\.\d+)?)", path.stem.casefold())
    return [Decimal(part) if i % 2 else part for i, part in enumerate(parts)], path.name
