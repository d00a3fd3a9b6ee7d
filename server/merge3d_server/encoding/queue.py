"""The order in which one encoder works on its scenes, a layer at a time.

Scenes are ranked by their work, in powers of two, and then by age. So a scene pauses only for a
smaller one, and few are ever half done. The oldest has a share of the time whatever its rank.
"""

import logging
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from merge3d.encoder import Encoder, Merged
from merge3d.index.model import Inputs
from merge3d.layers.lanes import Aside
from merge3d.layers.steps import Steps
from merge3d.merge.signals import Signals
from merge3d.meter import StageTimer
from merge3d.pipeline import PendingScene
from merge3d.scene import Scene
from merge3d_server.encoding.wire import Done, Early, Failed, IndexJob, Job, Vectors

Embed = Callable[[Inputs], Steps[torch.Tensor]]
FRAME_WORK = 8  # an unseen frame's work, where a known frame in a new scene is 1
OLDEST_SHARE = 0.15
UPLOAD_GRACE = 0.1  # seconds. A question often follows its upload at once, with other options.


@dataclass
class _Task:
    """One encoding, and the jobs that share it."""

    pending: PendingScene | None  # None for the index's work
    rank: int
    steps: Steps[Any] = field(init=False)
    result: Any = None  # signals or vectors, once the steps have ended
    jobs: dict[int, Job | IndexJob | Early] = field(default_factory=dict)

    @property
    def background(self) -> bool:
        return all(job.background for job in self.jobs.values())


class Queue:
    """Each job gets one `reply`. An exception fails only the jobs whose work raised it."""

    def __init__(
        self,
        encoder: Encoder,
        reply: Callable[[Done | Vectors | Failed], None],
        embedders: Mapping[str, Embed] | None = None,
        aside: Aside | None = None,
    ) -> None:
        """With `aside`, a scene is merged and sent there while the next one is encoded."""
        self._embedders, self._aside = embedders or {}, aside
        self._encoder, self._reply = encoder, reply
        self._tasks: dict[Hashable, _Task] = {}  # oldest first
        self._early: dict[int, _Task] = {}  # among the tasks only while they have work
        self._arrivals: dict[int, float] = {}  # of the jobs whose scene has had no step since
        self._owed = 0.0  # seconds, to the oldest task

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, job: Job | IndexJob | Early, arrival: float) -> None:
        with self._failing([job.number]):
            if isinstance(job, Job):
                return self._add_scene(job, arrival)
            if isinstance(job, Early):
                return self._add_early(job)
            rank = 0 if "input_ids" in job.inputs else FRAME_WORK.bit_length()
            self._tasks[job.number] = task = _Task(None, rank, jobs={job.number: job})
            task.steps = self._embedders[job.model](job.inputs)

    def _add_early(self, job: Early) -> None:
        pipeline, task = self._encoder.pipeline, self._early.get(job.number)
        if task and task.pending:
            pending = task.pending
            pending.scene += job.scene
        else:
            timer = StageTimer(self._encoder.backbone.device, self._encoder.report)
            retention = job.options.encoder_retention
            pending = PendingScene(
                job.scene, timer, retention=retention, guided=False, scored=False
            )
            rank = ((FRAME_WORK + 1) * job.frames).bit_length()
            self._early[job.number] = task = _Task(pending, rank, jobs={job.number: job})
        pipeline.start_early(pending)
        if job.number not in self._tasks:
            task.steps = pipeline.frames.complete(pending, self._waiting)
            self._tasks[job.number] = task

    def _add_scene(self, job: Job, arrival: float) -> None:
        early = self._early.pop(job.number, None)
        self._tasks.pop(job.number, None)
        begun = early.pending if early else None
        job = replace(job, scene=_with_pixels(job.scene, begun))
        if begun and not set(begun.scene.digests) <= set(job.scene.digests):
            early = begun = None  # a later frame has changed how VG-LLM pads them
        options, guided = job.options, self._encoder.needs_geometry(job.scene, job.options)
        key = job.scene.key, options.encoder_retention, guided, options.needs_3d_scores
        if key not in self._tasks:
            pending = self._encoder.start(job.scene, options, begun)
            work = FRAME_WORK * pending.unseen + (0 if pending.known else len(job.scene.views))
            self._tasks[key] = task = _Task(pending, work.bit_length())
            task.steps = self._encode(task, pending, early)
        self._tasks[key].jobs[job.number] = job
        self._arrivals[job.number] = arrival

    def remove(self, number: int) -> None:
        """An encoding ends with its last job. The frames that it has finished stay cached."""
        self._arrivals.pop(number, None)
        self._early.pop(number, None)
        for key, task in list(self._tasks.items()):
            if task.jobs.pop(number, None) and not task.jobs:
                self._tasks.pop(key).steps.close()

    @torch.inference_mode()
    def step(self) -> None:
        tasks = self._wanted()
        task = tasks[0] if self._owed > 0 else min(tasks, key=lambda task: task.rank)
        start = time.perf_counter()
        for number in task.jobs.keys() & self._arrivals:
            self._encoder.report("queue_wait", start - self._arrivals.pop(number))
        if task.result is None:
            with self._failing(list(task.jobs)):
                try:
                    next(task.steps)
                except StopIteration as end:
                    task.result = end.value
                    for number in task.jobs.keys() & self._early:
                        del self._tasks[number]
        else:
            self._answer(task, next(iter(task.jobs.values())))
        share = OLDEST_SHARE - (task is tasks[0])
        contested = any(other.rank < tasks[0].rank for other in tasks)
        self._owed = self._owed + share * (time.perf_counter() - start) if contested else 0

    def _answer(self, task: _Task, job: Job | IndexJob | Early) -> None:
        def answer() -> None:
            try:
                self._reply(self._finish(task, job))
            except Exception as error:
                self._report_failure([job.number], error)

        self.remove(job.number)
        if not self._aside:
            return answer()
        self._aside.start(answer)
        if not self._tasks:
            self._aside.wait()  # if it hangs, so must this thread, which gives the signs of life

    def _wanted(self) -> list[_Task]:
        tasks = list(self._tasks.values())
        return [task for task in tasks if not task.background] or tasks

    def _encode(self, task: _Task, pending: PendingScene, early: _Task | None) -> Steps[Signals]:
        if early and not pending.known:
            yield from early.steps
        patience = time.perf_counter() + UPLOAD_GRACE
        while task.background and time.perf_counter() < patience:
            time.sleep(UPLOAD_GRACE / 20)
            yield
        return (yield from self._encoder.pipeline.encode(pending, self._waiting))

    def _waiting(self) -> list[PendingScene]:
        return [task.pending for task in self._wanted() if task.pending]

    def _finish(self, task: _Task, job: Job | IndexJob | Early) -> Done | Vectors:
        if not (task.pending and isinstance(job, Job)):
            return Vectors(job.number, task.result)
        timer = task.pending.timer
        start = timer.now()
        merged = self._encoder.merge(task.result, job.options, job.scene.whole_tokens)
        timer.add("merge", start)
        plan = merged.plan.to("cpu")
        timer.flush(wait=True)
        return Done(job.number, Merged(merged.tokens, plan))

    @contextmanager
    def _failing(self, numbers: list[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for number in numbers:
                self.remove(number)
            self._report_failure(numbers, error)

    def _report_failure(self, numbers: list[int], error: Exception) -> None:
        logging.exception("merge3d: an encoding failed")
        traceback.clear_frames(error.__traceback__)  # its tensors go before the next step
        for number in numbers:
            self._reply(Failed(number, f"{type(error).__name__}: {error!s:.200}"))


def _with_pixels(scene: Scene, early: PendingScene | None) -> Scene:
    """A `KeyError` if the frames that came early were dropped, since their work had failed."""
    sent = dict(zip(early.scene.digests, early.scene.views, strict=True)) if early else {}
    frames = zip(scene.views, scene.digests, strict=True)
    views = tuple(view if len(view) else sent[digest] for view, digest in frames)
    return replace(scene, views=views)
