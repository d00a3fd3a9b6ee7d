"""Apple's ARKitScenes: lowres_wide/, lowres_depth/, a .pincam a frame, and lowres_wide.traj."""

from collections.abc import Iterator

from merge3d.capture.cameras import Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import for_size
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import STATE_INTRINSICS, Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import Track, from_quaternion, invert, quaternion_of
from merge3d.capture.sent import SentFile

STREAMS = "vga_wide", "lowres_wide"  # the sharper one first
SAME_SECONDS = 0.01  # names are rounded to a millisecond, and not always alike


def matches(folder: FilePath) -> bool:
    return any((folder / stream).is_dir() for stream in STREAMS)


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    stream = next(stream for stream in STREAMS if (folder / stream).is_dir())
    depths, lenses = (_by_time(folder / name) for name in ("lowres_depth", f"{stream}_intrinsics"))
    track = _track(folder / "lowres_wide.traj")
    for time, path in reading.sample(_by_time(folder / stream), parts.PHONE_FRAMES):
        camera = Camera(no_metres=f"no .pincam file has the intrinsics: {STATE_INTRINSICS}")
        if lens := parts.nearest(lenses, time, SAME_SECONDS):
            width, height, fx, fy, cx, cy = parts.numbers_of(lens)
            camera = for_size(Camera(fx, fy, cx, cy), (width, height), parts.size_of(path))
        camera = camera._replace(pose=track.at(time) if track else None, up="z")
        yield SentFile(path, parts.nearest(depths, time, SAME_SECONDS), camera, time=time)


def _by_time(folder: FilePath) -> list[tuple[float, FilePath]]:
    """Names are VIDEO_SECONDS."""
    return [(float(path.stem.rpartition("_")[2]), path) for path in parts.entries(folder, "*_*.*")]


def _track(path: FilePath) -> Track | None:
    """Ten lines a second: the time, and the world-to-camera axis-angle and translation."""
    track, rows = Track(), parts.rows_of(path) if path.is_file() else []
    for time, *values in (map(float, row) for row in rows):
        x, y, z, w = quaternion_of(values[:3])
        pose = invert(from_quaternion(values[3:], (x, y, z, w)))
        track.add(time, [row[3] for row in pose[:3]], (-x, -y, -z, w))
    return track if rows else None
