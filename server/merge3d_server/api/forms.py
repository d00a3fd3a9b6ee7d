"""The multipart fields that bring a capture."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

from fastapi import UploadFile
from pydantic import Field, model_validator

from merge3d.capture.cameras import check_count, parse_cameras
from merge3d.capture.formats import read_capture
from merge3d.capture.formats.reading import CaptureOptions, Reading
from merge3d.capture.packed import Pack, PackedPath
from merge3d.capture.scratch import Scratch
from merge3d.capture.sent import SentFile, checked_time, opened
from merge3d.errors import InputError
from merge3d.media.decoder import Cancelled, check_cancelled
from merge3d_server.api.uploads import TEXT_BYTES, reopened
from merge3d_server.settings import MB, Settings

UNPACKED_BODIES = 2  # what a capture may take in temporary files, in bodies of the largest size


class CaptureForm(CaptureOptions):
    frames: list[UploadFile] = Field(default=[], description="Images in order, or one video.")
    depths: list[UploadFile] = Field(default=[], description="One 16-bit PNG for each frame.")
    cameras: UploadFile | str | None = Field(
        default=None, description="JSON with fx, fy, cx, cy, camera_to_world and depth_scale."
    )
    times: list[str] = Field(
        default=[], description="Seconds for each image: a JSON list, or this field once for each."
    )
    capture: list[UploadFile] = Field(
        default=[],
        description="In place of frames: a zip, a bag, or a folder's files by relative name.",
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, values: Any) -> Any:
        """A page's form sends the fields that were left empty too."""
        return {name: value for name, value in values.items() if value not in ("", [""])}

    def files(
        self,
        settings: Settings,
        cancelled: Cancelled = None,
        note: Callable[[str], None] = lambda text: None,
    ) -> list[SentFile[IO[bytes]]]:
        """`note` is told what a capture has that is left out."""
        if bool(self.frames) == bool(self.capture):
            raise InputError("send frames or a capture, and not both")
        files = self._read_capture(settings, cancelled, note) if self.capture else self._frames()
        if not self.times:
            return files
        times = self._times([file.name for file in files])
        return [replace(file, time=time) for file, time in zip(files, times, strict=True)]

    def _read_capture(
        self, settings: Settings, cancelled: Cancelled, note: Callable[[str], None]
    ) -> list[SentFile[IO[bytes]]]:
        if self.depths or self.cameras:
            raise InputError("depths and cameras go with frames: a capture has its own")
        scratch = Scratch(UNPACKED_BODIES * settings.max_body_mb * MB)
        sent = [(each.filename or "", partial(reopened, each.file)) for each in self.capture]
        root = PackedPath(Pack("the upload", sent, scratch))
        lone = root / sent[0][0]
        reading = Reading(self, settings, note, scratch, partial(check_cancelled, cancelled))
        return opened(read_capture(lone if len(sent) == 1 and lone.is_file() else root, reading))

    def _frames(self) -> list[SentFile[IO[bytes]]]:
        for name in CaptureOptions.model_fields:
            if getattr(self, name):
                raise InputError(f"{name} says how a capture is read, and does not go with frames")
        names = [frame.filename or "" for frame in self.frames]
        files = [
            SentFile[IO[bytes]](frame.file, name=name, moving=len(names) == 1)
            for frame, name in zip(self.frames, names, strict=True)
        ]
        if not self.cameras:
            if self.depths:
                raise InputError("depths need cameras: send both")
            return files
        depths: list[Any] = [depth.file for depth in self.depths] or [None] * len(names)
        check_count("depths", len(depths), names)
        measured = zip(files, depths, parse_cameras(cameras_text(self.cameras), names), strict=True)
        return [replace(file, depth=depth, camera=camera) for file, depth, camera in measured]

    def _times(self, names: list[str]) -> Sequence[float | None]:
        words = ",".join(text.strip().strip("[]") for text in self.times).split(",")
        check_count("times", len(words), names)
        try:
            return [None if w.strip() == "null" else checked_time(float(w)) for w in words]
        except ValueError:
            raise InputError("times must be seconds, as finite numbers") from None


def cameras_text(sent: Any) -> str | bytes:
    """A form's field, as text or as a file."""
    text = sent if isinstance(sent, str) else sent.file.read(TEXT_BYTES + 1)
    if len(text) > TEXT_BYTES:
        raise InputError(f"cameras is too large; the limit is {TEXT_BYTES // MB} MB")
    return text
