"""Which files make up a scene."""

import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from merge3d.errors import InputError

T = TypeVar("T")
PathLike = str | os.PathLike[str]

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}


def scene_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Files as given, and each folder's images in natural order (frame2 before frame10)."""
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
        elif images := sorted(filter(_is_image, path.iterdir()), key=_natural):
            files += images
        else:
            raise InputError(f"{path} holds no images")
    return files


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items from first to last, at the truncated indices that VG-LLM samples."""
    if len(items) <= count:
        return list(items)
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def _is_image(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."


def _natural(path: Path) -> tuple[list[Decimal | str], str]:
    # Timestamps such as 1305.25.png and 1305.175.png compare as the decimals that they are.
    parts = re.split(r"(\d+(?:\.\d+)?)", path.stem.casefold())
    return [Decimal(part) if i % 2 else part for i, part in enumerate(parts)], path.name
