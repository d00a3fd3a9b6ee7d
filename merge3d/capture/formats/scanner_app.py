"""3D Scanner App's "All Data" export: frame_N.jpg, frame_N.json and depth_N.png."""

from collections.abc import Iterator

from merge3d.capture.formats import parts
from merge3d.capture.formats.intrinsics import from_matrix
from merge3d.capture.formats.parts import Found
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.poses import from_opengl, from_rows
from merge3d.capture.sent import SentFile


def matches(folder: FilePath) -> bool:
    listings = parts.entries(folder, "frame_*.json")
    return bool(listings) and b"cameraPoseARFrame" in parts.content_of(listings[0])


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    """Every frame has a camera and a depth image, but only some have a picture."""
    depths = parts.depths_in(folder)
    for path in parts.pictures_in(folder, "frame_*"):
        camera, time, listing = None, None, folder / f"{path.stem}.json"
        if listing.is_file():
            stated = parts.json_of(listing)
            pose = from_opengl(from_rows(stated["cameraPoseARFrame"]))
            camera = from_matrix(stated["intrinsics"])._replace(pose=pose, up="y")
            time = stated.get("time")
        yield SentFile(path, depths.get(path.stem.replace("frame", "depth")), camera, time=time)
