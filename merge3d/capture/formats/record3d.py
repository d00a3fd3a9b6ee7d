"""Record3D's "EXR + JPG sequence": rgb/, depth/ and metadata.json. Its .r3d file has rgbd/."""

from collections.abc import Iterator

from merge3d.capture.cameras import Camera
from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import for_size
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import from_opengl, from_quaternion
from merge3d.capture.sent import SentFile

PACKED = 'an .r3d file\'s depth cannot be read: export it from Record3D as "EXR + JPG sequence"'


def matches(folder: FilePath) -> bool:
    listing = _listing(folder)
    return bool(listing and _pictures(folder) and b'"poses"' in parts.content_of(listing))


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    """K is listed column by column, a pose starts with its quaternion, and depth is in metres."""
    stated, depths = parts.json_of(_listing(folder) or folder), parts.depths_in(folder / "depth")
    pictures = reading.sample(_pictures(folder), parts.PHONE_FRAMES)
    size = parts.size_of(pictures[0])
    fx, _, _, _, fy, _, cx, cy, _ = stated["K"]
    lenses = dict(enumerate(stated.get("perFrameIntrinsicCoeffs", ())))
    poses, times = dict(enumerate(stated["poses"])), stated.get("frameTimestamps", ())
    reason = PACKED if (folder / "rgbd").is_dir() and not depths else None
    for path in pictures:
        number = int(path.stem)
        lens = Camera(*lenses.get(number, (fx, fy, cx, cy))[:4])
        lens = for_size(lens, (stated["w"], stated["h"]), size)
        pose = poses.get(number)
        pose = pose and from_opengl(from_quaternion(pose[4:], pose[:4]))
        camera = lens._replace(depth_scale=1, pose=pose, up="y", no_metres=reason)
        time = times[number] if number < len(times) else number / (stated.get("fps") or 60)
        yield SentFile(path, depths.get(path.stem), camera, time=time)


def _listing(folder: FilePath) -> FilePath | None:
    return parts.first_file([folder / "metadata.json", folder / "metadata"])


def _pictures(folder: FilePath) -> list[FilePath]:
    return parts.pictures_in(folder / "rgb") or parts.pictures_in(folder / "rgbd")
