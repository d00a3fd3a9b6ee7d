"""The multipart fields that bring a capture."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

from fastapi import Request, UploadFile
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, model_validator

from merge3d.capture.cameras import check_count, parse_cameras
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d_server.settings import MB

CAMERAS_BYTES = 8 * MB


class CaptureForm(BaseModel):
    model_config = ConfigDict(extra="forbid")

    frames: list[UploadFile] = Field(min_length=1, description="Images in order, or one video.")
    depths: list[UploadFile] = Field(default=[], description="One 16-bit PNG for each frame.")
    cameras: UploadFile | str | None = Field(
        default=None,
        description="With depths: JSON with fx, fy, cx, cy, camera_to_world and depth_scale.",
    )
    times: list[str] = Field(
        default=[], description="Seconds for each image: a JSON list, or this field once for each."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, values: Any) -> Any:
        """A page's form sends the fields that were left empty too."""
        return {name: value for name, value in values.items() if value not in ("", [""])}

    def files(self) -> list[SentFile[IO[bytes]]]:
        names = [frame.filename or "" for frame in self.frames]
        files = [
            SentFile[IO[bytes]](frame.file, name=name, moving=len(names) == 1, time=time)
            for frame, name, time in zip(self.frames, names, self._times(names), strict=True)
        ]
        if not (self.depths and self.cameras):
            if self.depths or self.cameras:
                raise InputError("depths and cameras go together: send both, or neither")
            return files
        check_count("depths", len(self.depths), names)
        sent = self.cameras
        text = sent if isinstance(sent, str) else sent.file.read(CAMERAS_BYTES + 1)
        if len(text) > CAMERAS_BYTES:
            raise InputError(f"cameras is too large; the limit is {CAMERAS_BYTES // MB} MB")
        measured = zip(files, self.depths, parse_cameras(text, names), strict=True)
        return [replace(file, depth=depth.file, camera=camera) for file, depth, camera in measured]

    def _times(self, names: list[str]) -> Sequence[float | None]:
        if not self.times:
            return [None] * len(names)
        words = ",".join(text.strip().strip("[]") for text in self.times).split(",")
        check_count("times", len(words), names)
        with suppress(ValueError):
            times = list(map(float, words))
            if all(abs(time) < 1e12 for time in times):
                return times
        raise InputError("times must be seconds, as finite numbers")


class FormRoute(APIRoute):
    """Starlette's own limits, 1,000 files and 1 MB of text, are too low for a long capture."""

    def get_route_handler(self) -> Callable[..., Any]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Any:
            return await handler(_LongRequest(request.scope, request.receive))

        return handle


class _LongRequest(Request):
    def form(self, **_: Any) -> Any:
        files = 2 * self.app.state.services.settings.most_frames + 2
        return super().form(max_files=files, max_fields=files, max_part_size=CAMERAS_BYTES)
