"""Our own layout: frames/, depth/ and cameras.json. An export also has frames.json."""

from collections.abc import Iterator, Sequence

from merge3d.capture.cameras import Camera, check_count, parse_cameras
from merge3d.capture.formats.parts import Found, content_of, depths_in, entries, json_of, paired
from merge3d.capture.formats.reading import Reading
from merge3d.capture.packed import FilePath
from merge3d.capture.sent import SentFile, checked_time
from merge3d.errors import InputError
from merge3d.media.files import folder_images


def matches(folder: FilePath) -> bool:
    has_list = (folder / "cameras.json").is_file() or (folder / "frames.json").is_file()
    return has_list and (folder / "frames").is_dir()


def read(folder: FilePath, reading: Reading) -> Iterator[Found]:
    listed = json_of(folder / "frames.json") if (folder / "frames.json").is_file() else {}
    pictures = entries(folder / "frames")
    if not (isinstance(listed, dict) and listed.keys() == {path.name for path in pictures}):
        pictures, listed = folder_images(folder / "frames", reading.note), {}
    names, by_stem = [path.name for path in pictures], depths_in(folder / "depth")
    depths = paired(pictures, by_stem)
    if by_stem and not any(depths):
        check_count(str(folder / "depth"), len(by_stem), names)
    cameras: Sequence[Camera | None] = [None] * len(names)
    try:
        if by_stem or (folder / "cameras.json").is_file():
            cameras = parse_cameras(content_of(folder / "cameras.json"), names)
    except InputError as error:
        if by_stem:
            raise
        cameras = [Camera(no_metres=f"there is no depth, and {error}")] * len(names)
    for path, depth, camera in zip(pictures, depths, cameras, strict=True):
        facts = listed.get(path.name, {})
        name, time = str(facts.get("source", "")), checked_time(facts.get("time"))
        yield SentFile(path, depth, camera, name, time=time)
