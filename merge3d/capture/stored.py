"""A frame as it is stored, still compressed: enough to choose it, and to get it."""

from collections.abc import Callable
from dataclasses import dataclass, field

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

    def read_depth(self) -> Depth:
        if not self.camera:
            raise InputError("that frame was sent with no depth and camera")
        if not self.camera.pose:
            raise InputError("that frame's pose was lost")
        return Depth.read(self.depth(), self.camera, self.size)
