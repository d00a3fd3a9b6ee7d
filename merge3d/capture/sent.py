"""A frame as it is sent. This needs no NumPy, so the client uses it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from merge3d.capture.cameras import Camera
from merge3d.errors import InputError
from merge3d.media.files import lazy

Content = TypeVar("Content")
JPEG_QUALITY = 92  # of frames that are taken from a long video or a bag


@dataclass(frozen=True)
class SentFile(Generic[Content]):
    """An image or a video, as a path or as an open file."""

    picture: Content
    depth: Content | None = None
    camera: Camera | None = None
    name: str = ""
    moving: bool = False  # sent as a video, so an animation gives more than its first frame
    time: float | None = None  # an image's seconds, on any clock
    owner: object = field(default=None, compare=False)  # of temporary files, which last with it


def checked_time(time: Any) -> float | None:
    if time is not None and not (type(time) in (int, float) and abs(time) < 1e12):
        raise InputError("times must be seconds, as finite numbers")
    return None if time is None else float(time)


def opened(views: Sequence[SentFile[Path]]) -> list[SentFile[IO[bytes]]]:
    """A file that is alone may be a video or an animation."""
    files = []
    for view in views:
        picture = lazy(view.picture, view.owner)
        depth = lazy(view.depth, view.owner) if view.depth and view.camera else None
        name, moving = view.name or view.picture.name, len(views) == 1
        files.append(SentFile[IO[bytes]](picture, depth, view.camera, name, moving, view.time))
    return files
