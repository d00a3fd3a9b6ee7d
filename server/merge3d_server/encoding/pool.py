"""The encoder processes as one service: where a scene goes, and what happens when one dies."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import count

from torch import Tensor

from merge3d.backbones.layout import Layout
from merge3d.cache import ByteCache
from merge3d.encoder import Merged
from merge3d.index.model import Inputs
from merge3d.meter import Report
from merge3d.options import TUNED, Options
from merge3d.scene import Scene
from merge3d_server.encoding.handle import EncoderHandle
from merge3d_server.encoding.head_start import HeadStart
from merge3d_server.encoding.wire import IndexJob, Job, Setup

MAX_FAILED_STARTS = 5  # in a row, on one device


def merge_key(scene: Scene, options: Options) -> str:
    """Equal for requests that get the same tokens."""
    kept = scene.kept_tokens(options.retention)
    repaired = options.method == TUNED and options.encoder_retention < 1
    method = (options.method, options.seed) if kept < scene.tokens or repaired else None
    return repr((scene.key, options.encoder_retention, kept, method))


class Pool:
    def __init__(self, setups: Sequence[Setup], cache_bytes: int, report: Report) -> None:
        self.closed = False
        self._merged: ByteCache[Merged] = ByteCache(cache_bytes)  # a follow-up needs no encoder
        self._report, self._numbers = report, count()
        self._failed_starts = [0] * len(setups)
        self.handles: list[EncoderHandle] = []
        self.handles += (
            EncoderHandle(setup, report, self._restart, first=True) for setup in setups
        )

    @property
    def cache_bytes(self) -> float:
        return self._merged.nbytes + sum(handle.cache_bytes for handle in self.handles)

    async def merge(self, scene: Scene, options: Options, start: HeadStart | None = None) -> Merged:
        """Cancelling the task stops the work, unless another request shares it."""
        key = merge_key(scene, options)
        if merged := self._merged.get(key):
            self._abandon(scene)
            return merged
        if start and start.handle in self.handles:
            future = self._submit(Job(start.number, start.remainder(scene), options))
        else:
            future = self._submit(Job(next(self._numbers), scene, options))
        self._abandon(scene)  # only now, so that this job takes over a half-done encoding
        merged = await asyncio.wrap_future(future)
        self._merged.put(key, merged, merged.nbytes)
        return merged

    def head_start(self, frames: int, layout: Layout, options: Options) -> HeadStart | None:
        """For a scene of so many frames, which are all new.

        There is none with several encoders: only its decoded frames say where a scene belongs.
        """
        if len(self.handles) > 1:
            return None
        return HeadStart(next(self._numbers), self.handles[0], frames, layout, options)

    def prepare(self, scene: Scene, options: Options) -> Future[Merged]:
        """Encode a scene that will probably be asked about, behind all other work."""
        return self._submit(Job(next(self._numbers), scene, options, background=True))

    def has_idle_encoder(self) -> bool:
        return not all(handle.jobs for handle in self.handles)

    def embed(self, model: str, inputs: Inputs, background: bool) -> Tensor:
        """The vectors of the index or the detector. This blocks, so call it in a thread."""
        handle = min(self.handles, key=lambda each: (not each.ready.done(), len(each.jobs)))
        return handle.submit(IndexJob(next(self._numbers), inputs, background, model)).result()

    def _abandon(self, scene: Scene) -> None:
        """Stop preparing these frames: a request has said what it needs."""
        for handle in self.handles:
            for job, future in handle.scene_jobs():
                if job.background and set(job.scene.digests) & set(scene.digests):
                    future.cancel()

    def close(self) -> None:
        self.closed = True
        for handle in self.handles:
            handle.process.kill()

    def _submit(self, job: Job) -> Future[Merged]:
        handle = self._choose(job)
        handle.seen.update(dict.fromkeys(_frames(job), True))
        return handle.submit(job)

    def _choose(self, job: Job) -> EncoderHandle:
        """The encoder that has seen half of the frames or more, or else the least busy one."""
        frames = _frames(job)

        def cost(handle: EncoderHandle) -> tuple[int, bool, int]:
            seen = sum(frame in handle.seen for frame in frames)
            load = sum(len(other.scene.views) for other, _ in handle.scene_jobs())
            return -seen * (2 * seen >= len(frames)), not handle.ready.done(), load

        return min(self.handles, key=cost)

    def _restart(self, dead: EncoderHandle) -> None:
        if self.closed:
            return
        slot = self.handles.index(dead)
        self._failed_starts[slot] = self._failed_starts[slot] + 1 if dead.ready.exception() else 0
        if self._failed_starts[slot] >= MAX_FAILED_STARTS:
            return self.close()
        logging.error("merge3d: the encoder on %s stopped; starting another", dead.setup.device)
        self._report("encoder_restarts", 1)
        try:
            self.handles[slot] = EncoderHandle(dead.setup, self._report, self._restart, first=False)
        except OSError:  # no memory for a process
            self.close()


def _frames(job: Job) -> list[tuple[str, float]]:
    return [(digest, job.options.encoder_retention) for digest in job.scene.digests]
