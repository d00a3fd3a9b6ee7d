"""Work that depends on one frame alone: batched, cached, and shared by the scenes that need it."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from torch import Tensor

from merge3d.backbones.backbone import Backbone
from merge3d.cache import ByteCache
from merge3d.layers.encoding import stack_frames, to_device
from merge3d.layers.lanes import Lane
from merge3d.layers.later import Later, changed
from merge3d.layers.steps import Steps
from merge3d.meter import Report, StageTimer
from merge3d.scene import Scene

UNSCORED_SHARE = 1 / 8  # of the cache, what frames may take while their scores wait


class FrameTask(NamedTuple):
    stage: Literal["2d", "3d"]  # the tower's tokens, or the state from `Geometry.embed`
    share: float
    shape: tuple[int, int, int]  # channels, height and width
    digest: str


@dataclass
class FrameResults:
    """What one scene needs of its frames. What it has got is safe from eviction."""

    scene: Scene
    timer: StageTimer
    found: dict[FrameTask, tuple[Any, ...] | None] = field(default_factory=dict)

    @property
    def missing(self) -> list[FrameTask]:
        return [task for task, result in self.found.items() if result is None]

    def columns(self, tasks: list[FrameTask]) -> list[tuple[Any, ...]]:
        """For each kind of tensor in a result, that of every task."""
        results = [self.found[task] or () for task in tasks]
        return list(zip(*results, strict=True))


Waiting = Callable[[], Iterable[FrameResults]]
"""Gives the other scenes that are being encoded."""


class FrameRunner:
    def __init__(self, backbone: Backbone, cache: ByteCache[Any], report: Report) -> None:
        self._backbone, self._cache, self._report = backbone, cache, report
        self.guide_lane = Lane(backbone.device)
        self._unscored: deque[tuple[FrameTask, tuple[Any, ...], int]] = deque()  # with its bytes
        self._unscored_bytes = 0

    def request(self, results: FrameResults, tasks: list[FrameTask]) -> None:
        """Add these tasks to a scene's, with the results that the cache holds."""
        tasks = [task for task in tasks if task not in results.found]
        results.found |= {task: self._cache.get(task) for task in tasks}
        if tasks and tasks[0].stage == "2d":
            self._report("frame_cache_hits", len(tasks) - len(set(tasks) & set(results.missing)))

    def complete(self, results: FrameResults, waiting: Waiting) -> Steps[None]:
        """Scenes that are `waiting` fill up this one's batches, and get the frames they share."""
        while missing := results.missing:
            steps = self._encode_batch(missing[0], results, waiting)
            yield from self.guide_lane.run(steps) if missing[0].stage == "3d" else steps

    def _encode_batch(
        self, first: FrameTask, results: FrameResults, waiting: Waiting
    ) -> Steps[None]:
        batch = self._batch(first, [results, *waiting()])
        encode = self._backbone.see if first.stage == "2d" else self._backbone.embed
        steps = encode(stack_frames(list(batch.values())), first.share)
        columns = yield from results.timer.timed(first.stage, steps)
        for index, task in enumerate(batch):
            result = tuple(changed(column, partial(_row, index)) for column in columns)
            self._remember(task, result)
            for other in (results, *waiting()):
                if task in other.found:
                    other.found[task] = result
        results.timer.flush()
        if first.stage == "2d":
            self._report("frames_encoded", len(batch))

    def score_one(self) -> bool:
        """Work out a frame's waiting scores, which frees what they hold. False if none waits."""
        if not self._unscored:
            return False
        task, result, nbytes = self._unscored.popleft()
        self._unscored_bytes -= nbytes
        result[-1].get()
        self._cache.put(task, result, sum(x.nbytes for x in result))
        return True

    def _remember(self, task: FrameTask, result: tuple[Any, ...]) -> None:
        self._cache.put(task, result, sum(x.nbytes for x in result))
        if isinstance(result[-1], Later):
            self._unscored.append((task, result, sum(x.nbytes for x in result)))
            self._unscored_bytes += self._unscored[-1][2]
        while self._unscored_bytes > UNSCORED_SHARE * self._cache.capacity:
            self.score_one()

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


def _row(index: int, batch: Tensor) -> Tensor:
    return batch[index].clone()
