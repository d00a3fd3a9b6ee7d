"""The frames that a model sees, in their order, with their markers in the prompt."""

from collections.abc import Iterable

from merge3d.capture.clips import Packed
from merge3d.prompt import Marker, time_label
from merge3d.scene import Frame


class Shown:
    def __init__(self, ready: dict[int, Frame], told: dict[int, float], numbered: bool) -> None:
        """The separate frames, and the times that the model is told, by their indices."""
        self._ready, self._told, self._numbered = ready, told, numbered
        self.frames: list[Frame] = []  # a packed video's are pairs
        self.times: list[float | None] = []  # of each frame as it was sent
        self.markers: list[Marker] = []

    def add(self, indices: Iterable[int], packed: dict[range, Packed]) -> list[int]:
        """Gives the index of each new marker's first frame."""
        firsts = []
        for index in indices:
            video = next((span for span in packed if index in span), None)
            if not video:
                self._add_frame(index)
            elif index == video.start:
                self._add_video(packed[video])
            else:
                continue
            firsts.append(index)
        return firsts

    def _add_frame(self, index: int) -> None:
        label = f"Frame-{len(self.markers)}: " if self._numbered else ""
        if index in self._told:
            label += time_label(self._told[index])
        self.markers.append(Marker(self._append([self._ready[index]]), label))
        self.times.append(self._ready[index].time)

    def _add_video(self, video: Packed) -> None:
        self.markers.append(Marker(self._append(video.pairs), clip=video.clip))
        self.times += video.times

    def _append(self, frames: list[Frame]) -> range:
        start = len(self.frames)
        self.frames += frames
        return range(start, len(self.frames))
