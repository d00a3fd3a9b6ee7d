"""A scene's frames, depth and cameras as the files of multipart requests."""

import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import Image

from merge3d.capture.cameras import Camera, check_count, parse_cameras, to_json
from merge3d.capture.formats import read_files
from merge3d.capture.formats.parts import depths_in
from merge3d.capture.formats.reading import CaptureOptions, Reading
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.media.files import LazyFile
from merge3d_client.contents import BYTES, FormFile, cameras_json, depth_file, form_file

Progress = Callable[[int, int], None]
"""Called with the bytes sent so far and their total."""
Files = list[tuple[str, tuple[str, IO[bytes]]]]
FRAME_OVERHEAD = 2048  # bytes of a frame's camera and headers in a request


class Row(NamedTuple):
    """One frame, or a video."""

    picture: FormFile
    depth: FormFile | None = None
    camera: Camera | None = None
    time: float | None = None

    @property
    def size(self) -> int:
        return self.picture.size + (self.depth.size if self.depth else 0)


class Upload:
    """Files stay on disk and are read again for a fresh upload. The rest is copied at once."""

    def __init__(
        self,
        frames: Any,
        progress: Progress | None = None,
        depths: Any = None,
        cameras: Any = None,
        times: Any = None,
        only_new: bool = False,
        **stated: Any,
    ) -> None:
        self.only_new = only_new  # the server leaves out the frames that its scene has already
        self._progress, self._rows = progress, list[Row]()
        self._owners = set[object]()  # of temporary files
        reading = Reading(CaptureOptions.parse(stated))
        for item in _items(frames, ndim=3):
            if isinstance(item, str | os.PathLike | SentFile):
                self._rows += map(self._row, read_files([item], reading))
            else:
                self._rows.append(Row(form_file(item, "")))
        if not self._rows:
            raise InputError("a scene needs at least one frame")
        names = [row.picture.name or f"frame-{i}" for i, row in enumerate(self._rows)]
        if times is not None:
            seconds = [float(time) for time in (times if isinstance(times, Iterable) else [times])]
            check_count("times", len(seconds), names)
            self._rows = [r._replace(time=t) for r, t in zip(self._rows, seconds, strict=True)]
        if cameras is not None:
            parsed = parse_cameras(cameras_json(cameras, len(names)), names)
            self._measure(depths, list(map(reading.options.applied_to, parsed)), names)
        elif depths is not None:
            raise InputError("depths need cameras: give both")

    def batches(self, limits: Mapping[str, Any], stored: int = 0) -> list[range]:
        """The rows of each request, by the server's `/v1/limits`. Its scene has `stored` frames."""
        count = len(self._rows) + (0 if self.only_new else stored)
        if count > (most := limits["max_scene_frames"]):
            raise InputError(
                f"the scene would have {count} frames; the server's limit is {most}. "
                "--every N takes every Nth frame of a capture"
            )
        most, starts, room = limits["max_body_mb"], [], 0
        for index, row in enumerate(self._rows):
            if (size := row.size + FRAME_OVERHEAD) > most * 2**20:
                megabytes = f"{row.picture.name or 'a frame'} is {size / 2**20:.1f} MB"
                raise InputError(f"{megabytes}; the server's limit is {most} MB")
            if size > room:
                starts.append(index)
                room = most * 2**20
            room -= size
        return list(map(range, starts, [*starts[1:], len(self._rows)]))

    def times(self, batch: range) -> str | None:
        """As the form's field."""
        times = [self._rows[index].time for index in batch]
        return json.dumps(times) if any(time is not None for time in times) else None

    @contextmanager
    def files(self, batch: range, first: int = 0) -> Iterator[Files]:
        """Frames with no name of their own are numbered by their place, from `first`."""
        rows = self._rows[batch.start : batch.stop]
        parts = [("frames", row.picture) for row in rows]
        if any(row.depth for row in rows):
            blank, _ = depth_file(None, Camera())
            parts += [("depths", row.depth or blank) for row in rows]
        if any(row.camera for row in rows):
            text = json.dumps(to_json([row.camera for row in rows]))
            parts.append(("cameras", FormFile("cameras.json", text.encode())))
        sent = sum(row.size for row in self._rows[: batch.start])
        total = sent + sum(part.size for _, part in parts)
        total += sum(row.size for row in self._rows[batch.stop :])
        with ExitStack() as stack:
            files: Files = []
            for field, part in parts:
                name, content = part.name or f"frame-{first + len(files)}", part.content
                raw = io.BytesIO(content) if isinstance(content, bytes) else LazyFile(content)
                file = stack.enter_context(_Watched(raw, sent, total, self._progress))
                files.append((field, (name.encode(errors="replace").decode(), file)))
                sent += part.size
            yield files

    def _row(self, view: SentFile[Path]) -> Row:
        self._owners.add(view.owner)
        picture = FormFile(view.name or view.picture.name, view.picture)
        depth = FormFile(view.depth.name, view.depth) if view.depth and view.camera else None
        return Row(picture, depth, view.camera, view.time)

    def _measure(self, depths: Any, cameras: Sequence[Camera], names: list[str]) -> None:
        items = [None] * len(names)
        if depths is not None:
            items = [each for item in _items(depths, ndim=2) for each in _expanded(item)]
            check_count("depths", len(items), names)
        for index, (item, camera) in enumerate(zip(items, cameras, strict=True)):
            depth, camera = (None, camera) if item is None else depth_file(item, camera)
            self._rows[index] = self._rows[index]._replace(depth=depth, camera=camera)


def _items(given: Any, ndim: int) -> Iterable[Any]:
    single = isinstance(given, str | os.PathLike | BYTES | Image.Image) or hasattr(given, "read")
    return [given] if single or getattr(given, "ndim", 0) == ndim else given


def _expanded(item: Any) -> list[Any]:
    if not isinstance(item, str | os.PathLike):
        return [item]
    if not (path := Path(item)).exists():
        raise InputError(f"{path} does not exist")
    return list(depths_in(path).values()) if path.is_dir() else [path]


class _Watched(io.BufferedReader):
    def __init__(self, raw: Any, before: int, total: int, progress: Progress | None) -> None:
        super().__init__(raw, buffer_size=1)
        self._before, self._total, self._progress = before, total, progress

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if self._progress:
            self._progress(self._before + self.tell(), self._total)
        return chunk
