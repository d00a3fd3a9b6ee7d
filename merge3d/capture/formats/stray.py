"""Stray Scanner: rgb.mp4, depth/, camera_matrix.csv and odometry.csv."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from merge3d.capture.cameras import INTRINSICS, Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import from_matrix
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath, on_disk
from merge3d.capture.poses import from_quaternion
from merge3d.capture.sent import JPEG_QUALITY, SentFile
from merge3d.errors import InputError


def matches(folder: FilePath) -> bool:
    return (folder / "odometry.csv").is_file() and (folder / "rgb.mp4").is_file()


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    """The app has turned ARKit's cameras to our axes. Later versions log each frame's lens."""
    lines = parts.text_of(folder / "odometry.csv").splitlines()
    rows = list(csv.DictReader(lines, skipinitialspace=True))
    rows = [row for row in rows if row["qw"]]  # the last line may be cut short
    depths = parts.depths_in(folder / "depth")
    wanted = set(reading.sample(range(len(rows)), parts.PHONE_FRAMES))
    shared = from_matrix(parts.numbers_of(folder / "camera_matrix.csv"))
    for index, picture in _pictures(on_disk(folder / "rgb.mp4"), wanted, reading):
        row = rows[index]
        own: list[Any] = [float(row[name]) for name in INTRINSICS if row.get(name)]
        lens = Camera(*own) if len(own) == len(INTRINSICS) else shared
        values = [float(row[name]) for name in ("x", "y", "z", "qx", "qy", "qz", "qw")]
        camera = lens._replace(pose=from_quaternion(values[:3], values[3:]), up="y")
        name = f"{int(row['frame']):06}"
        time = float(row["timestamp"])
        yield SentFile(picture, depths.get(name), camera, f"{name}.jpg", time=time)


def _pictures(video: Path, wanted: set[int], reading: Reading) -> Iterator[tuple[int, Path]]:
    """As they are stored, since that is what the intrinsics refer to."""
    import av  # which would slow the start of every command

    limit = {"max_pixels": str(reading.limits.max_frame_pixels)}
    try:
        with video.open("rb") as file, av.open(file, "r", "mov", limit) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.options = dict(limit)
            last = max(wanted, default=-1)
            for index, frame in zip(range(last + 1), container.decode(stream), strict=False):
                reading.check()
                if index in wanted:
                    frame.to_image().save(content := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
                    yield index, reading.scratch.add(content)
    except av.FFmpegError as error:
        raise InputError(f"rgb.mp4 cannot be read: {error.strerror}") from None
