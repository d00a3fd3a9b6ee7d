"""The operator's settings. Each is a flag of `merge3d serve`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from merge3d.backbones.layout import FRAME_TOKENS, Layout
from merge3d.errors import InputError
from merge3d.index.model import CHECKPOINT
from merge3d.index.objects.detector import DETECTOR
from merge3d.media.limits import Limits
from merge3d.options import TUNED, Options

MB = 2**20
_AUTOMATIC = "focus", "measure", "video"  # options whose null takes the default of the server
_DATA = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")


class Settings(Limits):
    model_config = ConfigDict(frozen=True, extra="forbid")

    defaults: Options = Options()
    encoder_devices: list[str] = Field(
        default=[],
        description="One encoder process on each: cpu, cuda:1, ... Default: the engine's first.",
    )
    allowed_hosts: list[str] = Field(
        default=[], description="With no key: domain names by which clients reach this server."
    )
    hang_seconds: int = Field(
        default=30, ge=3, description="How long an encoder or the engine may be stuck."
    )
    max_body_mb: int = Field(default=2048, gt=0, description="Largest request body.")
    stall_seconds: float = Field(default=20, gt=0, description="Longest pause in an upload.")
    max_requests: int = Field(default=128, gt=0, description="Requests running or waiting.")
    encoder_batch: int = Field(default=1, gt=0, description="Frames in one pass on a GPU.")
    encoder_cache_mb: int = Field(default=2048, ge=0, description="Cache of encoder outputs.")
    merged_cache_mb: int = Field(default=256, ge=0, description="Cache of merged tokens.")
    frame_cache_mb: int = Field(default=512, ge=0, description="Cache of decoded frames.")
    scene_store_mb: int = Field(default=2048, gt=0, description="Room for unnamed scenes.")
    scene_dir: str = Field(
        default=str(_DATA / "merge3d" / "scenes"), description="The folder of named scenes."
    )
    scene_dir_mb: int | None = Field(
        default=None,
        gt=0,
        description="Room for named scenes. Default: nine tenths of what their disk has for them.",
    )
    merger: str | None = Field(default=None, description="A file from `merge3d tune`.")
    index_model: str | None = Field(
        default=CHECKPOINT, description="The image-text model that finds frames, or none."
    )
    detector_model: str | None = Field(
        default=DETECTOR, description="The OWL-ViT or OWLv2 that finds objects, or none."
    )
    vocabulary: str | None = Field(
        default=None, description="A file with the things of an inventory, one a line."
    )
    geometry: Literal["dinov2", "vggt"] | None = Field(
        default=None, description="The guide of a model that fuses none. Default: dinov2."
    )
    geometry_model: str | None = Field(default=None, description="The guide's folder or hub name.")
    max_frame_tokens: int = Field(
        default=FRAME_TOKENS, gt=0, description="Visual tokens of one frame, on Qwen's models."
    )

    def options(self, given: Mapping[str, Any], layout: Layout) -> Options:
        """A request's options over the server's defaults."""
        implied = {"focus": 0} if given.get("keyframes") else {}  # it asks for just so many
        given = {
            name: value
            for name, value in given.items()
            if value is not None or name not in _AUTOMATIC
        }
        options = Options.parse(self.defaults.model_dump() | implied | given)
        if options.focus and not self.index_model:
            raise InputError("focus needs an index, and this server has --index-model none")
        if options.measure and not self.detector_model:
            raise InputError("measure needs a detector, and this server has --detector-model none")
        layout.check(options)
        if options.method == TUNED and not self.merger:
            raise InputError(f"the method {TUNED} needs a server that was started with --merger")
        if (options.keyframes or 0) > self.max_frames:
            raise InputError(f"keyframes must be 1 to {self.max_frames}, not {options.keyframes}")
        return options

    def parts(self) -> dict[str, Any]:
        """What a backbone is built with."""
        chosen = self.model_dump(include={"geometry", "geometry_model"})
        return chosen | {"frame_tokens": self.max_frame_tokens}

    @classmethod
    def of(cls, model_config: Any) -> Self:
        """The settings ride in the model's config, which reaches every vLLM process."""
        return cls.model_validate_json(getattr(model_config.hf_config, "merge3d", "{}"))
