"""Replica, as iMAP and NICE-SLAM rendered it: results/, traj.txt, and cam_params.json above."""

from collections.abc import Iterator

from merge3d.capture.cameras import Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import find_intrinsics
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import from_rows
from merge3d.capture.sent import SentFile

RENDERED = {(1200, 680): Camera(600, 600, 599.5, 339.5)}
UNITS_A_METRE = 6553.5


def matches(folder: FilePath) -> bool:
    return (folder / "traj.txt").is_file() and bool(parts.pictures_in(folder / "results", "frame*"))


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    pictures = parts.pictures_in(folder / "results", "frame*")
    depths, rows = parts.depths_in(folder / "results"), parts.rows_of(folder / "traj.txt")
    places = [folder, folder.resolve().parent]
    lens = find_intrinsics(places, parts.size_of(pictures[0]), RENDERED)
    stated = parts.first_file(place / "cam_params.json" for place in places)
    units = parts.json_of(stated)["camera"]["scale"] if stated else UNITS_A_METRE
    for path in pictures:
        number = path.stem.removeprefix("frame")
        pose = from_rows(list(map(float, rows[int(number)]))) if int(number) < len(rows) else None
        camera = lens._replace(depth_scale=1 / units, pose=pose)
        yield SentFile(path, depths.get(f"depth{number}"), camera)
