"""The operator's settings. Each is a flag of `merge3d serve`."""

from typing import Any, Self

from pydantic import ConfigDict, Field

from merge3d.media.limits import Limits
from merge3d.options import Options

MB = 2**20


class Settings(Limits):
    model_config = ConfigDict(frozen=True, extra="forbid")

    defaults: Options = Options()
    encoder_devices: list[str] = Field(
        default=[],
        description="One encoder process on each: cpu, cuda:1, ... Default: the engine's first.",
    )
    max_body_mb: int = Field(default=2048, gt=0, description="Largest request body.")
    stall_seconds: float = Field(default=20, gt=0, description="Longest pause in an upload.")
    max_requests: int = Field(default=128, gt=0, description="Requests running or waiting.")
    encoder_cache_mb: int = Field(default=2048, ge=0, description="Cache of encoder outputs.")
    frame_cache_mb: int = Field(default=512, ge=0, description="Cache of decoded frames.")
    scene_store_mb: int = Field(default=2048, gt=0, description="Room for stored scenes.")

    @classmethod
    def of(cls, model_config: Any) -> Self:
        """The settings ride in the model's config, which reaches every vLLM process."""
        return cls.model_validate_json(getattr(model_config.hf_config, "merge3d", "{}"))
