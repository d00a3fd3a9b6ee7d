"""A request's first frames go to an encoder while its last ones are being decoded."""

import threading
from dataclasses import replace

import torch

from merge3d.backbones.layout import Layout
from merge3d.options import Options
from merge3d.scene import Frame, Scene
from merge3d_server.encoding.handle import EncoderHandle
from merge3d_server.encoding.wire import Cancel, Early

GROUP = 8  # frames that go together, at most. A GPU would spend its time launching smaller passes


class HeadStart:
    """The job that follows must have this `number`, and go to this `handle`."""

    def __init__(
        self, number: int, handle: EncoderHandle, frames: int, layout: Layout, options: Options
    ) -> None:
        self.number, self.handle = number, handle
        self._frames, self._layout, self._options = frames, layout, options
        self._held: list[Frame] = []
        self._sent: set[str] = set()
        self._lock, self._open = threading.Lock(), True

    def add(self, frame: Frame) -> None:
        """From any thread."""
        with self._lock:
            self._held.append(frame)
            if self._open and len(self._held) >= min(GROUP, self.handle.setup.batch):
                scene = self._layout.scene(self._held, self._options.fit)
                self._held = []
                self._sent.update(scene.digests)
                self.handle.send(Early(self.number, scene, self._options, self._frames))

    def remainder(self, scene: Scene) -> Scene:
        """The job's scene, without the pixels that the encoder has."""
        with self._lock:
            self._open = False
        frames = zip(scene.views, scene.digests, strict=True)
        views = tuple(torch.empty(0) if digest in self._sent else view for view, digest in frames)
        return replace(scene, views=views)

    def close(self) -> None:
        """If no job has followed, the encoder drops the frames."""
        with self._lock:
            if self._open:
                self._open = False
                self.handle.send(Cancel(self.number))
