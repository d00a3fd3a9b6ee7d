"""How much media one request may hold."""

from pydantic import BaseModel, Field

from merge3d.errors import InputError

LONG_VIDEO_RATE = 2  # frames a second. A video is long if that is more than the model can see
LONG_CAPTURE_PIXELS = 3_000_000  # what each frame beyond `max_frames` adds to a request's limit


class Limits(BaseModel):
    max_frames: int = Field(default=64, gt=0, description="Frames that the model sees at once.")
    max_scene_frames: int = Field(default=4096, gt=0, description="Frames in a stored scene.")
    video_frames: int = Field(default=32, gt=0, description="Frames taken from a short video.")
    long_video_frames: int = Field(default=1024, ge=0, description="Most frames of a long one.")
    max_frame_pixels: int = Field(default=80_000_000, gt=0, description="Pixels in one frame.")
    max_request_pixels: int = Field(
        default=3_300_000_000, gt=0, description="Pixels in all frames of one request."
    )

    @property
    def most_frames(self) -> int:
        """Of a capture, which may always be as long as what the model sees."""
        return max(self.max_frames, self.max_scene_frames)

    def count_if_long(self, frames: int, seconds: float, pixels: int) -> int:
        """How many frames a long video gives, for questions to choose from. 0 for a short one."""
        affordable = self.max_request_pixels // max(1, pixels)
        count = min(frames, int(LONG_VIDEO_RATE * seconds), affordable)
        count = min(count, self.long_video_frames, self.most_frames)
        return count if count > self.max_frames else 0

    def check_pixels(self, pixels: int, frames: int) -> None:
        limit = self.max_request_pixels + max(0, frames - self.max_frames) * LONG_CAPTURE_PIXELS
        if pixels > limit:
            raise InputError(f"the frames hold {pixels:,} pixels together; the limit is {limit:,}")


def check_frames(count: int, most: int) -> None:
    if count > most:
        raise InputError(f"the request has {count} frames or more; the limit is {most}")
