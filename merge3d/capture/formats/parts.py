"""What the formats have in common: lists of files, numbers in text, and pairing by time."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from PIL import Image

from merge3d.capture.cameras import Matrix
from merge3d.capture.packed import FilePath, on_disk
from merge3d.capture.poses import from_rows
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.media.files import IMAGE_SUFFIXES, natural
from merge3d.media.headers import FORMATS

T = TypeVar("T")
Found = SentFile[FilePath]
DEPTH_SUFFIXES = ".png", ".pgm", ".tif", ".tiff", ".npy", ".exr"
PICTURE_FOLDERS = "color", "colour", "rgb", "image", "images", "frames"
PHONE_FRAMES = 1024  # taken from an app's recording
TEXT_BYTES = 2**25


def entries(folder: FilePath, pattern: str = "*") -> list[FilePath]:
    """In natural order, without hidden ones. A folder that does not exist has none."""
    every = folder.iterdir() if folder.is_dir() else ()
    found = (path for path in every if path.name[0] != "." and fnmatchcase(path.name, pattern))
    return sorted(found, key=natural)


def pictures_in(folder: FilePath, pattern: str = "*") -> list[FilePath]:
    return [path for path in entries(folder, pattern) if path.suffix.lower() in IMAGE_SUFFIXES]


def depths_in(folder: FilePath) -> dict[str, FilePath]:
    """By their stems. Of a PNG and an array with one stem, the PNG may be a preview."""
    paths = [path for path in entries(folder) if path.suffix.lower() in DEPTH_SUFFIXES]
    arrays = {path.stem: path for path in paths if path.suffix.lower() in (".npy", ".exr")}
    return {path.stem: path for path in paths} | arrays


def paired(pictures: Sequence[FilePath], depths: dict[str, FilePath]) -> list[FilePath | None]:
    """Each picture's depth: by name, or else in order if there is one for each."""
    by_name = [depths.get(path.stem) for path in pictures]
    return list(depths.values()) if not any(by_name) and len(depths) == len(pictures) else by_name


def first_file(paths: Iterable[FilePath]) -> FilePath | None:
    return next((path for path in paths if path.is_file()), None)


def picture_folder(folder: FilePath) -> FilePath | None:
    named = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    return next((named[n] for n in PICTURE_FOLDERS if n in named and pictures_in(named[n])), None)


def content_of(path: FilePath) -> bytes:
    with path.open("rb") as file:
        content = b"".join(file.read(TEXT_BYTES // 4) for _ in range(5))
    if len(content) > TEXT_BYTES:
        raise InputError(f"{path} is too large; the limit is {TEXT_BYTES >> 20} MB")
    return content


def text_of(path: FilePath) -> str:
    return content_of(path).decode("utf-8-sig", errors="replace")


def json_of(path: FilePath) -> Any:
    return json.loads(content_of(path))


def rows_of(path: FilePath) -> list[list[str]]:
    """The words of each line, without comments. Windows writes an infinity as -1.#INF."""
    lines = text_of(path).replace("1.#INF", "inf").replace("1.#IND", "nan").splitlines()
    rows = (line.partition("#")[0].replace(",", " ").split() for line in lines)
    return [row for row in rows if row]


def numbers_of(path: FilePath) -> list[float]:
    words = text_of(path).replace(",", " ").split()
    return [math.nan if "#" in word else float(word) for word in words]


def matrix_in(path: FilePath) -> Matrix | None:
    return from_rows(numbers_of(path)) or None if path.is_file() else None


def size_of(path: FilePath) -> tuple[int, int]:
    with Image.open(on_disk(path), formats=[name for name in FORMATS if name != "HEIF"]) as image:
        return image.size


def nearest(log: Sequence[tuple[float, T]], time: float, gap: float) -> T | None:
    """`log` is in the order of its times."""
    after = bisect_left(log, time, key=lambda entry: entry[0])
    near = [entry for entry in log[max(after - 1, 0) : after + 1] if abs(entry[0] - time) <= gap]
    return min(near, key=lambda entry: abs(entry[0] - time))[1] if near else None
