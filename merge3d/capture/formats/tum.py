"""TUM RGB-D's layout, which ETH3D and many SLAM programs share: rgb.txt, depth.txt and poses."""

from collections.abc import Iterator

from merge3d.capture.cameras import Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import find_intrinsics
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import NEAR_SECONDS, from_quaternion
from merge3d.capture.sent import SentFile

KINECT = {(640, 480): Camera(525, 525, 319.5, 239.5)}  # as TUM recommends
DEPTH_SCALE = 1 / 5000
DEPTH_SECONDS = 0.04  # its streams are not synchronised
POSE_FILES = "groundtruth.txt", "pose.txt", "poses.txt", "CameraTrajectory.txt", "trajectory.txt"


def matches(folder: FilePath) -> bool:
    return (folder / "rgb.txt").is_file()


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    pictures = [(time, folder / name) for time, (name,) in _log(folder / "rgb.txt")]
    depths = [(time, folder / name) for time, (name,) in _log(folder / "depth.txt")]
    poses = _log(parts.first_file(folder / name for name in POSE_FILES))
    lens = Camera()
    if first := parts.first_file(path for _, path in pictures):
        lens = find_intrinsics([folder], parts.size_of(first), KINECT)
    for time, path in pictures:
        values = list(map(float, parts.nearest(poses, time, NEAR_SECONDS) or ()))
        pose = from_quaternion(values[:3], values[3:]) if values else None
        camera = lens._replace(depth_scale=DEPTH_SCALE, pose=pose)
        yield SentFile(path, parts.nearest(depths, time, DEPTH_SECONDS), camera, time=time)


def _log(path: FilePath | None) -> list[tuple[float, list[str]]]:
    rows = parts.rows_of(path) if path and path.is_file() else []
    return sorted((float(time), rest) for time, *rest in rows)
