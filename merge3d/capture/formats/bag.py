"""ROS 1 and ROS 2 bags, and MCAP. Reading them needs the `ros` extra."""

from collections.abc import Iterable
from importlib.util import find_spec

from merge3d.capture.formats import parts
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import BAG_SUFFIXES, FilePath
from merge3d.errors import InputError


def is_bag(path: FilePath) -> bool:
    return path.suffix.lower() in BAG_SUFFIXES and path.is_file()


def matches(folder: FilePath) -> bool:
    """A ROS 2 bag's folder, or one with the parts of a recording and no pictures."""
    if (folder / "metadata.yaml").is_file() and parts.entries(folder, "*.zstd"):
        return True
    has_pictures = parts.pictures_in(folder) or parts.picture_folder(folder)
    return any(map(is_bag, parts.entries(folder))) and not has_pictures


def read(path: FilePath, reading: Reading) -> Iterable[Found]:
    if not find_spec("rosbags"):
        raise InputError(f"{path} is a ROS bag, and this install lacks the `ros` extra to read it")
    from merge3d.capture.ros.frames import read_bag

    files = list(filter(is_bag, parts.entries(path))) if path.is_dir() else [path]
    return read_bag(path, files, reading)
