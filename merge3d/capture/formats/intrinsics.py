"""A camera's intrinsics from whichever file states them, or from its data set."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from merge3d.capture.cameras import COEFFICIENTS, Camera
from merge3d.capture.formats.parts import entries, json_of, numbers_of, text_of
from merge3d.capture.formats.reading import STATE_INTRINSICS
from merge3d.capture.packed import FilePath

Size = tuple[int, int]
NAMES = re.compile(r"calib|intrins|^cam(era)?(_?(params|info|matrix))?$|^k$|^_info$", re.IGNORECASE)
SUFFIXES = ".txt", ".json", ".yaml", ".yml", ".csv"
_NUMBER = r"[\"']?\s*[:=]\s*([-+.\deE]+)"


def from_matrix(values: Sequence[float]) -> Camera:
    """Of a 3x3, 3x4 or 4x4 matrix, row by row."""
    side = 4 if len(values) == 12 else math.isqrt(len(values))
    return Camera(values[0], values[side + 1], values[2], values[side + 2])


def for_size(camera: Camera, stated: Sequence[float], actual: Size) -> Camera:
    if tuple(stated) == actual:
        return camera
    return camera.resized(actual[0] / stated[0], actual[1] / stated[1])


def find_intrinsics(
    folders: Iterable[FilePath], size: Size, data_set: dict[Size, Camera] | None = None
) -> Camera:
    """A data set's own hold only at its frames' size, and only where no file states others."""
    for folder in folders:
        files = [path for path in entries(folder) if _may_state_them(path)]
        files.sort(key=lambda path: not re.search("colou?r|rgb", path.name.lower()))
        for path in files:
            with suppress(ValueError, LookupError, TypeError, ArithmeticError):
                return _read(path, size)
        if files:
            return _unknown(f"{files[0].name} has the intrinsics in a form that cannot be read")
    if data_set and size in data_set:
        return data_set[size]
    return _unknown("no file states the intrinsics of these {}x{} frames".format(*size))


def _unknown(cause: str) -> Camera:
    return Camera(no_metres=f"{cause}: {STATE_INTRINSICS}")


def _may_state_them(path: FilePath) -> bool:
    is_other = re.search("depth|extrins", path.name.lower())
    return bool(NAMES.search(path.stem) and not is_other) and path.suffix.lower() in SUFFIXES


def _read(path: FilePath, size: Size) -> Camera:
    text = text_of(path)
    if "intrinsic_matrix" in text:  # Open3D's, column by column
        stated = json_of(path)
        fx, _, _, _, fy, _, cx, cy, _ = stated["intrinsic_matrix"]
        camera = Camera(fx, fy, cx, cy, 1 / stated.get("depth_scale", 1000))
        return for_size(camera, (stated["width"], stated["height"]), size)
    if line := re.search("m_calibrationColorIntrinsic =(.*)", text):  # ScanNet's C++ export
        return from_matrix(list(map(float, line[1].split())))
    if re.search(r"\bfx\b" + _NUMBER, text):
        return _by_names(text, size)
    values = numbers_of(path)
    if len(values) in (9, 12, 16) and not values[1]:
        is_transposed = len(values) == 9 and not values[2]
        return from_matrix(
            [*values[::3], *values[1::3], *values[2::3]] if is_transposed else values
        )
    fx, fy, cx, cy, *bends = values
    if len(bends) not in (0, 4, 5, 8) or not fy:
        raise ValueError("these are other numbers")
    return Camera(fx, fy, cx, cy, distortion=dict(zip(COEFFICIENTS, bends, strict=False)))


def _by_names(text: str, size: Size) -> Camera:
    """Settings files, in JSON or YAML. One with two cameras does not say which is meant."""

    def value(name: str, default: float | None = None) -> float:
        found = set(map(float, re.findall(rf"\b(?:{name})\b{_NUMBER}", text)))
        (only,) = found or ([] if default is None else [default])
        return only

    camera = Camera(value("fx"), value("fy"), value("cx|ppx"), value("cy|ppy"))
    camera = camera._replace(
        distortion={name: value(name, 0) for name in COEFFICIENTS},
        fisheye=bool(re.search("kannala|equidistant", text, re.IGNORECASE)),
    )
    return for_size(camera, (value("w|width", size[0]), value("h|height", size[1])), size)
