"""A frame as it is sent. This needs no NumPy, so the client uses it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from merge3d.capture.cameras import Camera

Content = TypeVar("Content")


@dataclass(frozen=True)
class SentFile(Generic[Content]):
    """An image or a video, as a path or as an open file."""

    picture: Content
    depth: Content | None = None
    camera: Camera | None = None
    name: str = ""
    moving: bool = False  # sent as a video, so an animation gives more than its first frame
    time: float | None = None  # an image's seconds, on any clock
