"""transforms.json, of nerfstudio, instant-ngp, NeRFCapture and NeRF's own scenes."""

import math
from collections.abc import Iterator
from typing import Any

from merge3d.capture.cameras import COEFFICIENTS, MILLIMETRES, Camera
from merge3d.capture.formats.parts import Found, entries, first_file, json_of, size_of
from merge3d.capture.formats.reading import STATE_INTRINSICS, STATE_UNIT, Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import from_opengl
from merge3d.capture.sent import SentFile
from merge3d.media.files import natural

PINHOLES = "OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL"
FISHEYES = "OPENCV_FISHEYE", "RADIAL_FISHEYE", "SIMPLE_RADIAL_FISHEYE"
COLMAP = f"COLMAP made the poses, in a unit of its own. If you have made that metres, {STATE_UNIT}"


def matches(folder: FilePath) -> bool:
    return bool(_lists(folder))


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    frames: dict[FilePath, dict[str, Any]] = {}
    for shared in map(json_of, _lists(folder)):
        for frame in shared["frames"]:
            name = frame["file_path"].replace("\\", "/")
            path = first_file(folder / f"{name}{end}" for end in ("", ".png", ".jpg"))
            frames[path or folder / name] = shared | frame
    for path in sorted(frames, key=lambda path: (str(path.parent), natural(path))):
        frame = frames[path]
        name = frame.get("depth_file_path", frame.get("depth_path"))
        depth = folder / name.replace("\\", "/") if name else None
        camera = _lens(frame, size_of(path)) if depth and path.is_file() else Camera()
        if "colmap_im_id" in frame and not camera.no_metres:
            camera = camera._replace(no_metres=COLMAP)
        scale = frame.get("integer_depth_scale", MILLIMETRES)
        matrix = frame.get("transform_matrix")
        camera = camera._replace(
            depth_scale=frame.get("depth_unit_scale_factor", scale),
            pose=matrix and from_opengl(matrix),
        )
        yield SentFile(path, depth, camera)


def _lists(folder: FilePath) -> list[FilePath]:
    whole = folder / "transforms.json"
    return [whole] if whole.is_file() else entries(folder, "transforms_*.json")


def _lens(frame: dict[str, Any], size: tuple[int, int]) -> Camera:
    """Its pixel centres lie at halves, and its images may have been reduced since."""
    model = frame.get("camera_model", "OPENCV")
    if model not in PINHOLES + FISHEYES:
        return Camera(no_metres=f"the camera_model {model!s:.40} is neither pinhole nor fisheye")
    if not (frame.get("fl_x") or frame.get("camera_angle_x")):
        return Camera(no_metres=f"transforms.json has no intrinsics: {STATE_INTRINSICS}")
    width, height = frame.get("w", size[0]), frame.get("h", size[1])
    fx = frame.get("fl_x") or width / 2 / math.tan(frame["camera_angle_x"] / 2)
    fy = frame.get("fl_y", fx)
    camera = Camera(fx, fy, frame.get("cx", width / 2) - 0.5, frame.get("cy", height / 2) - 0.5)
    return camera.resized(size[0] / width, size[1] / height)._replace(
        distortion={name: frame.get(name, 0) for name in COEFFICIENTS},
        fisheye=model in FISHEYES or bool(frame.get("is_fisheye")),
    )
