"""What a user can state about a capture, and what the formats share while they read one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from merge3d.capture.cameras import INTRINSICS, Camera
from merge3d.capture.scratch import Scratch
from merge3d.errors import InputError
from merge3d.media.files import warn
from merge3d.media.limits import Limits

T = TypeVar("T")
UNPACKED_BYTES = 2**35
# A reason for no metres that ends in one of these no longer holds once the user has done so.
STATE_INTRINSICS = "state them with --intrinsics FX,FY,CX,CY"
STATE_UNIT = "state the depth's unit with --depth-scale"


class CaptureOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    depth_scale: float | None = Field(
        default=None, gt=0, le=1000, description="Metres in one unit of a capture's depth files."
    )
    intrinsics: str | None = Field(
        default=None, description="FX,FY,CX,CY in the pixels of a capture's colour frames."
    )
    every: int | None = Field(default=None, gt=0, description="Take every Nth frame of a capture.")
    colour_topic: str | None = Field(default=None, description="A bag's topic of colour images.")
    depth_topic: str | None = Field(default=None, description="A bag's topic of depth images.")
    world_frame: str | None = Field(
        default=None, description="A bag's fixed frame. Default: the root of its tf tree."
    )

    @field_validator("intrinsics", mode="before")
    @classmethod
    def _four_numbers(cls, given: Any) -> str | None:
        if given is None:
            return None
        words = given.replace(",", " ").split() if isinstance(given, str) else given
        values = [float(word) for word in words]
        if len(values) != 4 or not all(map(math.isfinite, values)) or 0 in values[:2]:
            raise InputError("intrinsics must be four numbers: FX,FY,CX,CY")
        return ",".join(map(repr, values))

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls(**given)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
            raise InputError(f"{fault['loc'][0]}: {fault['msg']}") from None

    def applied_to(self, camera: Camera) -> Camera:
        """What the user states wins over the files."""
        reason = camera.no_metres or ""
        if self.intrinsics:
            stated: Any = zip(INTRINSICS, map(float, self.intrinsics.split(",")), strict=True)
            camera = camera._replace(**dict(stated))
            reason = "" if reason.endswith(STATE_INTRINSICS) else reason
        if self.depth_scale:
            camera = camera._replace(depth_scale=self.depth_scale)
            reason = "" if reason.endswith(STATE_UNIT) else reason
        return camera._replace(no_metres=reason or None)


@dataclass(frozen=True)
class Reading:
    options: CaptureOptions = field(default_factory=CaptureOptions)
    limits: Limits = field(default_factory=Limits)
    note: Callable[[str], None] = warn  # tells the user what was left out
    scratch: Scratch = field(default_factory=lambda: Scratch(UNPACKED_BYTES))
    check: Callable[[], None] = lambda: None  # raises to give up

    def sample(self, frames: Sequence[T], most: int | None = None) -> Sequence[T]:
        """Of a recording, which can have 60 frames a second."""
        most = min(most or self.limits.most_frames, self.limits.most_frames)
        step = self.options.every or max(1, math.ceil(len(frames) / most))
        if step > 1 and not self.options.every:
            self.note(f"took 1 in {step} of the recording's {len(frames)} frames: see --every")
        return frames[::step]
