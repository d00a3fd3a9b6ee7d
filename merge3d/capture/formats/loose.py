"""A folder in no known layout. Its views are kept, and the user is told what else it holds."""

import re
from collections import Counter

from merge3d.capture.cameras import Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.sent import SentFile
from merge3d.media.files import folder_images, some_names

PREVIEW = re.compile("thumb|preview|cover|poster", re.IGNORECASE)
GEOMETRY = re.compile("depth|pose|traj|odom|intrins|calib|cameras|groundtruth", re.IGNORECASE)
LAYOUT = "frames/, depth/ and cameras.json"


def own_pictures(folder: FilePath) -> list[FilePath]:
    """A picture or two that only show what the folder holds are not views of it."""
    pictures = parts.pictures_in(folder)
    only_previews = len(pictures) < 3 and all(PREVIEW.search(path.stem) for path in pictures)
    return [] if only_previews else pictures


def read(folder: FilePath, home: FilePath, reading: Reading) -> list[Found]:
    """`home` has the pictures, and is the folder or lies within it."""
    views = folder_images(home, reading.note)
    others = {*parts.entries(folder), *parts.entries(home)} - {*views, home}
    unused = [path.name for path in others if _is_geometry(path)]
    camera = None
    if any(path.name in ("sparse", "colmap") for path in others):
        camera = Camera(no_metres="COLMAP's reconstruction is in a unit of its own, not in metres")
    elif unused:
        camera = Camera(
            no_metres=f"{some_names(sorted(unused))} cannot be used: metres need depth, poses and "
            f"intrinsics in a known layout, such as {LAYOUT}"
        )
    return [SentFile(path, camera=camera) for path in views]


def describe(folder: FilePath) -> str:
    """Why it cannot be read, and what to do."""
    entries = parts.entries(folder)
    kinds = Counter(path.suffix.lower() or "other" for path in entries if not path.is_dir())
    held = [f"{count} {kind:.12} file{'s' * (count > 1)}" for kind, count in kinds.most_common(5)]
    if folders := [f"{path.name}/" for path in entries if path.is_dir()]:
        held.append(some_names(folders))
    return (
        f"{folder} holds no images, and no capture in a known format. It has "
        f"{', '.join(held) or 'nothing'}. Give the folder that has the pictures, or a video. For "
        f"metres, export the app's raw data, or lay the files out as {LAYOUT}"
    )


def _is_geometry(path: FilePath) -> bool:
    is_deep_picture = path.suffix.lower() in parts.DEPTH_SUFFIXES  # since it is not among the views
    return is_deep_picture or bool(GEOMETRY.search(path.name))
