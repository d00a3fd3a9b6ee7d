"""Work that depends on one frame alone: batched, cached, and shared by the scenes that need it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from merge3d.backbones.backbone import Backbone
from merge3d.cache import ByteCache
from merge3d.layers.encoding import to_device
from merge3d.layers.steps import Steps
from merge3d.meter import Report, StageTimer
from merge3d.scene import Scene, Shape


class FrameTask(NamedTuple):
    stage: Literal["2d", "3d"]  # the tower's tokens, or the state from `Geometry.embed`
    share: float
    shape: Shape
    digest: str


@dataclass
class FrameResults:
    """What one scene needs of its frames. What it has got is safe from eviction."""

    scene: Scene
    timer: StageTimer
    found: dict[FrameTask, tuple[Tensor, ...] | None] = field(default_factory=dict)

    @property
    def missing(self) -> list[FrameTask]:
        return [task for task, result in self.found.items() if result is None]

    def columns(self, tasks: list[FrameTask]) -> list[tuple[Tensor, ...]]:
        """For each kind of tensor in a result, that of every task."""
        results = [self.found[task] or () for task in tasks]
        return list(zip(*results, strict=True))


Waiting = Callable[[], Iterable[FrameResults]]
"""Gives the other scenes that are being encoded."""


class FrameRunner:
    def __init__(self, backbone: Backbone, cache: ByteCache[Any], report: Report) -> None:
        self._backbone, self._cache, self._report = backbone, cache, report

    def request(self, results: FrameResults, tasks: list[FrameTask]) -> None:
        """Add these tasks to a scene's, with the results that the cache holds."""
        results.found |= {task: self._cache.get(task) for task in tasks}
        if tasks[0].stage == "2d":
            self._report("frame_cache_hits", len(tasks) - len(set(tasks) & set(results.missing)))

    def complete(self, results: FrameResults, waiting: Waiting) -> Steps[None]:
        """Scenes that are `waiting` fill up this one's batches, and get the frames they share."""
        while missing := results.missing:
            first = missing[0]
            batch = self._batch(first, [results, *waiting()])
            steps = self._run(first, torch.stack(list(batch.values())))
            columns = yield from results.timer.timed(first.stage, steps)
            for index, task in enumerate(batch):
                result = tuple(column[index].clone() for column in columns)
                self._cache.put(task, result, sum(x.nbytes for x in result))
                for other in (results, *waiting()):
                    if task in other.found:
                        other.found[task] = result
            results.timer.flush()
            if first.stage == "2d":
                self._report("frames_encoded", len(batch))

    def _batch(self, first: FrameTask, scenes: list[FrameResults]) -> dict[FrameTask, Tensor]:
        """Missing tasks that differ from the first only in their frame, with their pixels."""
        alike = {}
        for results in scenes:
            for task in results.missing:
                if task._replace(digest=first.digest) == first:
                    alike[task] = results.scene
        batch = {}
        for task, scene in islice(alike.items(), self._backbone.batch):
            pixels = scene.pixels(scene.digests.index(task.digest))
            batch[task] = to_device(pixels, self._backbone.device)
        return batch

    def _run(self, task: FrameTask, pixels: Tensor) -> Steps[Iterable[Tensor]]:
        backbone = self._backbone
        if task.stage == "3d":
            rows, columns = (side // backbone.layout.cell for side in task.shape)
            return [(yield from backbone.geometry.embed(pixels, (rows, columns), task.share))]
        return vars((yield from backbone.tower(pixels, task.share))).values()
