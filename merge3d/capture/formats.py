"""A capture's folder as its recorder or dataset lays it out, in the axes and units of `cameras`."""

import json
import math
import os
import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from merge3d.capture.cameras import MILLIMETRES, Camera, check_count, parse_cameras
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError, InputWarning
from merge3d.media.files import IMAGE_SUFFIXES, PathLike, natural, scene_files

T = TypeVar("T")
TUM_INTRINSICS, TUM_SCALE = (525, 525, 319.5, 239.5), 1 / 5000  # as its authors recommend
TUM_DEPTH_GAP, TUM_POSE_GAP = 0.04, 0.05  # seconds. Its streams are not synchronised
SEVEN_SCENES_INTRINSICS = 585, 585, 320, 240


Sources = PathLike | Iterable[PathLike | SentFile[Path]]


def read_files(sources: Sources) -> list[SentFile[Path]]:
    """Files as given, each capture's views, and each other folder's images."""
    views: list[SentFile[Path]] = []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        if isinstance(source, SentFile):
            views.append(source)
            continue
        path = Path(source)
        path = path.parent if path.name in ("transforms.json", "cameras.json") else path
        try:
            found = list(read(path)) if path.is_dir() and (read := _format(path)) else []
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"the capture in {path} cannot be read: {reason}") from None
        for file in (file for view in found for file in (view.picture, view.depth) if file):
            if not file.is_file():
                raise InputError(f"{file} does not exist")
        views += found or map(SentFile, scene_files(path))
    return views


def is_capture(folder: Path) -> bool:
    return _format(folder) is not None


def _format(folder: Path) -> Callable[[Path], Iterable[SentFile[Path]]] | None:
    # Beside a folder's own images, color/ or frames/ alone is just another folder.
    loose = any(path.suffix.lower() in IMAGE_SUFFIXES for path in folder.glob("[!.]*"))
    marks = [
        (["transforms.json"], _nerfstudio),
        (["rgb.txt"], _tum),
        (["color/", "pose/"] if loose else ["color/"], _scannet),
        (["frames/", "cameras.json"] if loose else ["frames/"], _native),
        (["[!.]*.pose.txt"], _seven_scenes),
    ]
    return next((read for names, read in marks if all(any(folder.glob(n)) for n in names)), None)


def _native(folder: Path) -> Iterable[SentFile[Path]]:
    pictures = scene_files(folder / "frames")
    if not (folder / "depth").is_dir():
        return map(SentFile, pictures)
    names, depths = [path.name for path in pictures], scene_files(folder / "depth")
    cameras = parse_cameras((folder / "cameras.json").read_bytes(), names)
    by_stem = {path.stem: path for path in depths}
    if by_stem.keys() <= {path.stem for path in pictures}:
        return map(SentFile, pictures, [by_stem.get(path.stem) for path in pictures], cameras)
    check_count(str(folder / "depth"), len(depths), names)
    return map(SentFile, pictures, depths, cameras)


def _nerfstudio(folder: Path) -> Iterator[SentFile[Path]]:
    """Its cameras look along -z with y up, and its pixel centres lie at halves."""
    shared, frames = json.loads((folder / "transforms.json").read_bytes()), {}
    for frame in shared["frames"]:
        path = folder / frame["file_path"].replace("\\", "/")
        frames[path if path.suffix else path.with_suffix(".png")] = shared | frame
    if bent := {f.get("camera_model", "OPENCV") for f in frames.values()} - {"OPENCV", "PINHOLE"}:
        warnings.warn(f"depth is skipped: {min(bent)} is no pinhole", InputWarning, stacklevel=2)
    for path in sorted(frames, key=lambda path: (path.parent, natural(path))):
        frame = frames[path]
        if bent or not (depth := frame.get("depth_file_path", frame.get("depth_path"))):
            yield SentFile(path)
            continue
        width, height = _size(path)
        across, down = width / frame.get("w", width), height / frame.get("h", height)
        fx = frame.get("fl_x") or width / across / 2 / math.tan(frame["camera_angle_x"] / 2)
        yield SentFile(
            path,
            folder / depth.replace("\\", "/"),
            Camera(
                fx * across,
                frame.get("fl_y", fx) * down,
                frame.get("cx", width / across / 2) * across - 0.5,
                frame.get("cy", height / down / 2) * down - 0.5,
                frame.get("integer_depth_scale", MILLIMETRES),
                [[x, -y, -z, t] for x, y, z, t in frame["transform_matrix"]],
            ),
        )


def _scannet(folder: Path) -> Iterator[SentFile[Path]]:
    """What its Python reader exports. A lost pose is a matrix of -inf."""
    pictures = scene_files(folder / "color")
    if not ((folder / "depth").is_dir() and (folder / "pose").is_dir()):
        yield from map(SentFile, pictures)
        return
    fx, fy, cx, cy = _intrinsics(_numbers(folder / "intrinsic" / "intrinsic_color.txt"))
    width, height = _size(pictures[0])
    if abs(2 * cx / width - 1) > 0.15:  # the exporter resizes frames, but not their intrinsics
        across, down = (width / 1296, height / 968) if cx > 480 else (width / 640, height / 480)
        fx, fy, cx, cy = fx * across, fy * down, (cx + 0.5) * across - 0.5, (cy + 0.5) * down - 0.5
    for path in pictures:
        camera = Camera(fx, fy, cx, cy, MILLIMETRES, _matrix(folder / "pose" / f"{path.stem}.txt"))
        yield SentFile(path, _first([folder / "depth" / f"{path.stem}.png"]), camera)


def _seven_scenes(folder: Path) -> Iterator[SentFile[Path]]:
    """frame-N.color.png, .depth.png and .pose.txt, as in 3DMatch and ScanNet's C++ export."""
    fx, fy, cx, cy = _stated_intrinsics(folder) or SEVEN_SCENES_INTRINSICS
    for path in sorted(folder.glob("[!.]*.color.*"), key=natural):
        stem = path.name.partition(".color.")[0]
        camera = Camera(fx, fy, cx, cy, MILLIMETRES, _matrix(folder / f"{stem}.pose.txt"))
        yield SentFile(
            path, _first(folder / f"{stem}.depth.{end}" for end in ("png", "pgm")), camera
        )


def _tum(folder: Path) -> Iterator[SentFile[Path]]:
    pictures, depths, poses = (_log(folder / f"{n}.txt") for n in ("rgb", "depth", "groundtruth"))
    fx, fy, cx, cy = _stated_intrinsics(folder) or TUM_INTRINSICS
    for time, (name,) in pictures:
        depth, pose = _nearest(depths, time, TUM_DEPTH_GAP), _nearest(poses, time, TUM_POSE_GAP)
        camera = Camera(fx, fy, cx, cy, TUM_SCALE, _pose(*map(float, pose)) if pose else None)
        yield SentFile(folder / name, folder / depth[0] if depth else None, camera)


def _log(path: Path) -> list[tuple[float, list[str]]]:
    lines = path.read_text("utf-8-sig").splitlines() if path.is_file() else []
    rows = (line.partition("#")[0].replace(",", " ").split() for line in lines)
    return sorted((float(row[0]), row[1:]) for row in rows if row)


def _nearest(log: Sequence[tuple[float, T]], time: float, gap: float) -> T | None:
    after = bisect_left(log, time, key=lambda entry: entry[0])
    near = [entry for entry in log[max(after - 1, 0) : after + 1] if abs(entry[0] - time) <= gap]
    return min(near, key=lambda entry: abs(entry[0] - time))[1] if near else None


def _pose(*values: float) -> list[list[float]] | None:
    """From a position and a quaternion with its real part last."""
    tx, ty, tz, x, y, z, w = values
    if not (norm := x * x + y * y + z * z + w * w):
        return None
    s = 2 / norm
    return [
        [1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w), tx],
        [s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w), ty],
        [s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y), tz],
    ]


def _stated_intrinsics(folder: Path) -> tuple[float, float, float, float] | None:
    if info := _first([folder / "_info.txt"]):
        line = re.findall(r"m_calibrationColorIntrinsic =(.*)", info.read_text("utf-8-sig"))[0]
        return _intrinsics(list(map(float, line.split())))
    path = _first(place / "camera-intrinsics.txt" for place in (folder, folder.resolve().parent))
    return _intrinsics(_numbers(path)) if path else None


def _intrinsics(matrix: list[float]) -> tuple[float, float, float, float]:
    side = math.isqrt(len(matrix))
    return matrix[0], matrix[side + 1], matrix[2], matrix[side + 2]


def _matrix(path: Path) -> Any:
    values = _numbers(path) if path.is_file() else []
    return [values[start : start + 4] for start in range(0, len(values), 4)] or None


def _numbers(path: Path) -> list[float]:
    words = path.read_text("utf-8-sig").replace(",", " ").split()
    return [math.nan if "#" in word else float(word) for word in words]  # Windows writes -1.#INF


def _first(paths: Iterable[Path]) -> Path | None:
    return next(filter(Path.is_file, paths), None)


def _size(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size
