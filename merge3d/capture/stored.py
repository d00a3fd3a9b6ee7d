"""A frame as it is stored, still compressed: enough to choose it, and to get it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from blake3 import blake3

from merge3d.capture.cameras import Camera
from merge3d.capture.depth import Depth
from merge3d.errors import InputError

Load = Callable[[], bytes]
DIGEST_BYTES = 32


@dataclass(frozen=True)
class StoredFrame:
    source: str  # the file's name
    time: float | None  # seconds into a video, or as they were given
    size: tuple[int, int]  # as it was sent, upright
    key: bytes  # the picture's digest, and then the depth image's
    thumbnail: bytes  # keyframes are chosen by this,
    voxels: bytes  # and by these, where it has depth and a pose
    camera: Camera | None
    picture: Load = field(compare=False)  # the file as it was sent, or a video's frame as a PNG
    depth: Load = field(compare=False, default=bytes)
    coarse: bytes = field(compare=False, default=b"")  # a small depth image, for the check
    fault: str | None = None  # why the check allows it no metres

    @property
    def turn(self) -> int:
        return self.camera.turn if self.camera else 1

    @property
    def view_key(self) -> bytes:
        return view_key(self.key, self.turn)

    @property
    def has_depth(self) -> bool:
        return len(self.key) > DIGEST_BYTES

    @property
    def no_metres(self) -> str | None:
        return self.fault or (self.camera.no_metres if self.camera else None)

    def read_depth(self) -> Depth:
        if self.no_metres:
            raise InputError(f"there are no metres: {self.no_metres}")
        if not (self.camera and self.has_depth):
            raise InputError("that frame was sent with no depth")
        if not self.camera.pose:
            raise InputError("that frame's pose was lost")
        return Depth.read(self.depth(), self.camera, self.size)


def view_key(key: bytes, turn: int) -> bytes:
    """Names what a model sees of a frame: its picture, turned upright."""
    digest = key[:DIGEST_BYTES]
    return digest if turn == 1 else blake3(digest + bytes([turn])).digest()
