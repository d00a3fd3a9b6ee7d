"""How much media one request may hold."""

from pydantic import BaseModel, Field


class Limits(BaseModel):
    max_frames: int = Field(default=64, gt=0, description="Frames that the model sees at once.")
    max_scene_frames: int = Field(default=4096, gt=0, description="Frames in a stored scene.")
    video_frames: int = Field(default=32, gt=0, description="Frames taken from a video.")
    max_frame_pixels: int = Field(default=80_000_000, gt=0, description="Pixels in one frame.")
    max_request_pixels: int = Field(
        default=3_300_000_000, gt=0, description="Pixels in all frames of one request."
    )

    @property
    def most_frames(self) -> int:
        """Of a capture, which may always be as long as what the model sees."""
        return max(self.max_frames, self.max_scene_frames)
