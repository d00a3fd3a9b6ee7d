"""ScanNet's exports: color/, depth/ and pose/, or N.jpg, N.png and N.txt in one folder."""

from collections.abc import Iterator

from merge3d.capture.cameras import Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import find_intrinsics
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.sent import SentFile

SIZES = (1296, 968), (640, 480)  # of its colour frames


def matches(folder: FilePath) -> bool:
    return bool(_pose_folder(folder) and parts.picture_folder(folder)) or _is_flat(folder)


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    """A lost pose is a matrix of -inf."""
    poses, colour = _pose_folder(folder), parts.picture_folder(folder)
    if poses and colour:
        pictures, depths = parts.pictures_in(colour), parts.depths_in(folder / "depth")
    else:
        poses, pictures = folder, parts.pictures_in(folder, "*.jpg")
        depths = parts.depths_in(folder)
    size = parts.size_of(pictures[0])
    lens = _as_exported(find_intrinsics([folder / "intrinsic", folder], size), size)
    for path, depth in zip(pictures, parts.paired(pictures, depths), strict=True):
        yield SentFile(path, depth, lens._replace(pose=parts.matrix_in(poses / f"{path.stem}.txt")))


def _pose_folder(folder: FilePath) -> FilePath | None:
    return next((folder / n for n in ("pose", "poses") if parts.entries(folder / n, "*.txt")), None)


def _is_flat(folder: FilePath) -> bool:
    """As mmdetection3d unpacks it."""
    return (folder / "intrinsic.txt").is_file() and bool(parts.entries(folder, "*.jpg"))


def _as_exported(lens: Camera, size: tuple[int, int]) -> Camera:
    """The exporter resizes frames, but not their intrinsics."""
    if abs(2 * lens.cx / size[0] - 1) > 0.15:
        for width, height in SIZES:
            if abs(2 * lens.cx / width - 1) < 0.05 and abs(2 * lens.cy / height - 1) < 0.08:
                return lens.resized(size[0] / width, size[1] / height)
    return lens
