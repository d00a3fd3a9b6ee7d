"""The frames that a model sees, in their order, with their markers in the prompt."""

from merge3d.capture.clips import Packed
from merge3d.prompt import Marker, time_label
from merge3d.scene import Frame


class Shown:
    def __init__(self, numbered: bool) -> None:
        self._numbered = numbered
        self.frames: list[Frame] = []  # a packed video's are pairs
        self.times: list[float | None] = []  # of each frame as it was sent
        self.markers: list[Marker] = []

    def add_frame(self, frame: Frame, told: float | None) -> None:
        """The model is `told` that time."""
        label = f"Frame-{len(self.markers)}: " if self._numbered else ""
        if told is not None:
            label += time_label(told)
        self.markers.append(Marker(self._append([frame]), label))
        self.times.append(frame.time)

    def add_video(self, video: Packed) -> None:
        self.markers.append(Marker(self._append(video.pairs), clip=video.clip))
        self.times += video.times

    def _append(self, frames: list[Frame]) -> range:
        start = len(self.frames)
        self.frames += frames
        return range(start, len(self.frames))
