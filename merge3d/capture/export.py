"""A stored scene as a zip in our folder layout, made piece by piece."""

import io
import json
import zipfile
from collections.abc import Iterator

from PIL import Image

from merge3d.capture.archive import Archive
from merge3d.capture.cameras import to_json
from merge3d.capture.depth_files import suffix_of
from merge3d.capture.stored import StoredFrame

BATCH = 64  # frames whose facts are in memory at once


def export(archive: Archive) -> Iterator[bytes]:
    """Every file is checked first, so that damage is an error and not a zip that ends early."""
    count = archive.header().frames
    for start in range(0, count, BATCH):
        with archive.transaction():  # opening the file takes longer than reading a frame
            for frame in archive.unchecked_frames(range(count)[start : start + BATCH]).values():
                frame.picture()
                frame.depth()
    return _pieces(archive, count)


def _pieces(archive: Archive, count: int) -> Iterator[bytes]:
    outlet, cameras, listed = _Outlet(), [], {}
    with zipfile.ZipFile(outlet, "w") as packed:
        for index, frame in enumerate(_frames(archive, count)):
            with archive.transaction():
                picture, depth = frame.picture(), frame.depth()
            name = f"{index:05}{_picture_suffix(picture)}"
            packed.writestr(f"frames/{name}", picture)
            if depth:
                packed.writestr(f"depth/{index:05}{suffix_of(depth)}", depth)
            cameras.append(frame.camera)
            listed[name] = {"source": frame.source, "time": frame.time}
            yield outlet.take()
        packed.writestr("frames.json", json.dumps(listed))
        if any(cameras):
            packed.writestr("cameras.json", json.dumps(to_json(cameras)))
    yield outlet.take()


def _frames(archive: Archive, count: int) -> Iterator[StoredFrame]:
    for start in range(0, count, BATCH):
        yield from archive.unchecked_frames(range(count)[start : start + BATCH]).values()


def _picture_suffix(content: bytes) -> str:
    """Pillow would refuse to open the largest JPEGs, and a PNG with damaged metadata."""
    if content.startswith((b"\xff\xd8", b"\x89PNG")):
        return ".jpg" if content[0] == 0xFF else ".png"
    return f".{Image.open(io.BytesIO(content)).format}".lower()


class _Outlet(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, content: bytes) -> int:  # type: ignore[override]
        self._pieces.append(content)
        return len(content)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)
