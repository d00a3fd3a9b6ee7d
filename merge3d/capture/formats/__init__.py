"""Captures as their recorders lay them out, in the axes and units of `cameras`.

Each family's module has `matches(folder)` and `read(folder, reading)`. None needs NumPy but the
one for bags, so the client reads a capture where it lies and sends only what is used.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from zipfile import BadZipFile

from PIL import Image

from merge3d.capture.cameras import Camera, checked
from merge3d.capture.formats import (
    arkitscenes,
    bag,
    loose,
    native,
    nerfstudio,
    open3d,
    parts,
    polycam,
    record3d,
    replica,
    scanner_app,
    scannet,
    seven_scenes,
    stray,
    tum,
)
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import ZIP_SUFFIXES, FilePath, is_zip, on_disk, open_zip
from merge3d.capture.sent import SentFile, checked_time
from merge3d.errors import FULL_DISK, InputError
from merge3d.media.files import VIDEO_SUFFIXES, PathLike, some_names
from merge3d.media.headers import is_deep

Sources = PathLike | Iterable[PathLike | SentFile[Path]]
RECORDINGS = stray, record3d, arkitscenes, bag  # which sample their frames themselves
FORMATS = (
    *(nerfstudio, tum, native, polycam, scanner_app, replica, seven_scenes),
    *(*RECORDINGS, scannet, open3d),
)
LISTINGS = "transforms.json", "cameras.json"  # files that stand for their folder
NESTING = 3  # how many folders deep a capture is looked for
_DAMAGE = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
_ZIP_DAMAGE = BadZipFile, zlib.error, EOFError, NotImplementedError


def read_files(sources: Sources, reading: Reading | None = None) -> list[SentFile[Path]]:
    """Files as given, each capture's views, and each other folder's images."""
    reading, views = reading or Reading(), []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        if isinstance(source, SentFile):
            views.append(source)
        elif Path(source).exists():
            views += read_capture(Path(source), reading)
        else:
            raise InputError(f"{source} does not exist")
    return views


def read_capture(path: FilePath, reading: Reading) -> list[SentFile[Path]]:
    """A folder, a zip, a bag, or one image or video."""
    try:
        return _usable(list(_find(path, reading)), path, reading)
    except InputError:
        raise
    except (*_DAMAGE, *_ZIP_DAMAGE, Image.DecompressionBombError, OSError) as error:
        if getattr(error, "errno", None) in FULL_DISK:
            raise
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        if isinstance(error, FileNotFoundError):
            reason = f"{Path(error.filename).name} is missing"
        raise InputError(f"the capture in {path} cannot be read: {reason!s:.300}") from None


def is_capture(folder: FilePath) -> bool:
    """Beside a folder's own images, color/ or frames/ alone is just another folder."""
    return bool(_format(folder) or (not loose.own_pictures(folder) and _weak_home(folder)))


def _find(path: FilePath, reading: Reading, may_unzip: bool = True) -> Iterable[Found]:
    if path.is_file():
        if path.name in LISTINGS:
            return _find(path.parent, reading, may_unzip)
        if may_unzip and is_zip(path):
            return _find(open_zip(path, reading.scratch), reading, may_unzip=False)
        return bag.read(path, reading) if bag.is_bag(path) else [SentFile(path)]
    if family := _format(path):
        views = family.read(path, reading)
        return views if family in RECORDINGS else list(views)[:: reading.options.every]
    if home := path if loose.own_pictures(path) else parts.picture_folder(path):
        return loose.read(path, home, reading)[:: reading.options.every]
    inner = list(_captures_below(path, NESTING))
    if len(inner) > 1:
        names = some_names([str(each).removeprefix(f"{path}/") for each in inner])
        raise InputError(f"{path} holds several captures: give one of {names}")
    entries = parts.entries(path)
    whole = [each for each in entries if each.suffix.lower() in (*VIDEO_SUFFIXES, *ZIP_SUFFIXES)]
    for found in inner, whole, entries:
        if len(found) == 1 and (found[0].is_dir() or found is whole):
            return _find(found[0], reading, may_unzip)
    if parts.pictures_in(path):
        return loose.read(path, path, reading)
    raise InputError(loose.describe(path))


def _format(folder: FilePath) -> ModuleType | None:
    return next((family for family in FORMATS if family.matches(folder)), None)


def _weak_home(folder: FilePath) -> bool:
    """Whether it has a folder of pictures, and none beside that but for their depth."""
    home = parts.picture_folder(folder)
    return bool(home and (home.name in ("color", "frames") or (folder / "depth").is_dir()))


def _captures_below(folder: FilePath, levels: int) -> Iterator[FilePath]:
    for path in parts.entries(folder) if levels else ():
        if path.is_dir():
            yield from [path] if is_capture(path) else _captures_below(path, levels - 1)


def _usable(found: list[Found], source: FilePath, reading: Reading) -> list[SentFile[Path]]:
    """The views whose files exist, on the disk. Numbers that cannot be right give no metres."""
    listed = [file for view in found for file in (view.picture, view.depth) if file]
    if missing := [file.name for file in listed if not file.is_file()]:
        reading.note(f"skipped in {source} as missing: {some_names(missing)}")
    views: list[SentFile[Path]] = []
    for view in found:
        reading.check()
        if not view.picture.is_file():
            continue
        name = view.name or view.picture.name
        depth = on_disk(view.depth) if view.depth and view.depth.is_file() else None
        camera = view.camera and _valid(reading.options.applied_to(view.camera), name)
        time, picture = checked_time(view.time), on_disk(view.picture)
        views.append(SentFile(picture, depth, camera, name, time=time, owner=reading.scratch))
    if not views:
        raise InputError(f"none of the pictures of the capture in {source} exists")
    if _is_picture(next((view.depth for view in views if view.depth), None)):
        reason = "the depth images are 8-bit pictures of depth, which hold no distances"
        for index, kept in enumerate(views):
            camera = (kept.camera or Camera())._replace(no_metres=reason)
            views[index] = replace(kept, depth=None, camera=camera)
    return views


def _valid(camera: Camera, name: str) -> Camera:
    try:
        return checked([camera], [name])[0]
    except InputError as error:
        return Camera(no_metres=str(error).replace("frame 1 of 1 ", "frame "))


def _is_picture(depth: Path | None) -> bool:
    if depth:
        with suppress(Exception), Image.open(depth, formats=("PNG", "JPEG", "TIFF")) as image:
            return not is_deep(image)
    return False
