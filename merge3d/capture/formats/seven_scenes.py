"""frame-N.color.png, .depth.png and .pose.txt: 7-Scenes, 3DMatch and ScanNet's C++ export."""

from collections.abc import Iterator

from merge3d.capture.cameras import INTRINSICS, Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import find_intrinsics
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import IDENTITY, compose, invert
from merge3d.capture.sent import SentFile

# 7-Scenes publishes the intrinsics and poses of its Kinect's depth sensor, and leaves the depth
# unregistered. The colour camera has another focal length, and sits 25 mm to the side.
SIZE, DEPTH_SENSOR, COLOUR_CAMERA = (640, 480), Camera(585, 585, 320, 240), (525, 525, 320, 240)
DEPTH_TO_COLOUR = [[1, 0, 0, -0.0256], *IDENTITY[1:]]
REGISTERED = Camera(*COLOUR_CAMERA)._replace(
    depth_camera=dict(zip(INTRINSICS, DEPTH_SENSOR, strict=False))
    | {"depth_to_colour": DEPTH_TO_COLOUR}
)


def matches(folder: FilePath) -> bool:
    return bool(parts.entries(folder, "*.pose.txt") and parts.pictures_in(folder, "*.color.*"))


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    pictures, depths = parts.pictures_in(folder, "*.color.*"), parts.depths_in(folder)
    size = parts.size_of(pictures[0])
    lens = find_intrinsics([folder, folder.resolve().parent], size, {SIZE: DEPTH_SENSOR})
    is_raw = size == SIZE and lens.intrinsics == DEPTH_SENSOR.intrinsics
    is_raw &= not reading.options.intrinsics
    for path in pictures:
        stem = path.name.partition(".color.")[0]
        pose = parts.matrix_in(folder / f"{stem}.pose.txt")
        if is_raw and pose:
            pose = compose(pose, invert(DEPTH_TO_COLOUR))
        camera = (REGISTERED if is_raw else lens)._replace(pose=pose)
        yield SentFile(path, depths.get(f"{stem}.depth"), camera)
