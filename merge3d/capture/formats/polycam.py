"""Polycam's raw export: keyframes/ with images/, cameras/ and depth/."""

from collections.abc import Iterator

from merge3d.capture.cameras import INTRINSICS, Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import for_size
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import from_opengl
from merge3d.capture.sent import SentFile


def matches(folder: FilePath) -> bool:
    return bool(_version(folder))


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    """A file's name is its time in microseconds."""
    pictures, cameras = _version(folder)
    depths = parts.depths_in(pictures.parent / "depth")
    for path in parts.pictures_in(pictures):
        camera, listing = None, cameras / f"{path.stem}.json"
        if listing.is_file():
            stated = parts.json_of(listing)
            lens = Camera(*(stated[name] for name in INTRINSICS))
            lens = for_size(lens, (stated["width"], stated["height"]), parts.size_of(path))
            matrix = [[stated[f"t_{row}{column}"] for column in range(4)] for row in range(3)]
            camera = lens._replace(pose=from_opengl(matrix), up="y")
        time = int(path.stem) / 1e6 if path.stem.isdecimal() else None
        yield SentFile(path, depths.get(path.stem), camera, time=time)


def _version(folder: FilePath) -> tuple[FilePath, ...]:
    """The corrected images and cameras have had their loops closed, if the app got to that."""
    home = folder if folder.name == "keyframes" else folder / "keyframes"
    for prefix in "corrected_", "":
        pictures, cameras = home / f"{prefix}images", home / f"{prefix}cameras"
        if pictures.is_dir() and (cameras.is_dir() or not prefix):
            return pictures, cameras
    return ()
