"""Open3D's reconstructions, and Redwood's data: color/, depth/, intrinsic.json and a .log."""

from collections.abc import Iterator

from merge3d.capture.cameras import Matrix
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import find_intrinsics
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.sent import SentFile

LOGS = "scene/trajectory.log", "trajectory.log", "odometry.log"


def matches(folder: FilePath) -> bool:
    is_marked = _log(folder) or parts.entries(folder, "*intrinsic*.json")
    return bool(is_marked and (folder / "depth").is_dir() and parts.picture_folder(folder))


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    pictures = parts.pictures_in(parts.picture_folder(folder) or folder)
    depths = parts.paired(pictures, parts.depths_in(folder / "depth"))
    lens = find_intrinsics([folder], parts.size_of(pictures[0]))
    log = _log(folder)
    poses = _poses(log) if log else []
    if len(poses) != len(pictures):
        lens = lens._replace(
            no_metres=f"{log.name} has {len(poses)} poses for {len(pictures)} frames"
            if log
            else "there are no poses: Open3D's reconstruction writes them to scene/trajectory.log"
        )
    for index, (path, depth) in enumerate(zip(pictures, depths, strict=True)):
        pose = poses[index] if len(poses) == len(pictures) else None
        yield SentFile(path, depth, lens._replace(pose=pose))


def _log(folder: FilePath) -> FilePath | None:
    return parts.first_file(folder / name for name in LOGS)


def _poses(log: FilePath) -> list[Matrix]:
    """Each is a line of three whole numbers, and then four rows."""
    rows = [list(map(float, row)) for row in parts.rows_of(log)]
    return [rows[start + 1 : start + 5] for start in range(0, len(rows), 5)]
