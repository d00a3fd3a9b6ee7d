"""A scene to its signals, a layer at a time, never encoding a scene or a frame twice."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from merge3d import budget
from merge3d.backbones.backbone import Backbone
from merge3d.cache import ByteCache
from merge3d.frame_work import FrameResults, FrameRunner, FrameTask, Waiting
from merge3d.layers.encoding import Encoding, to_device
from merge3d.layers.later import Later, now
from merge3d.layers.similarity import unit
from merge3d.layers.steps import Steps
from merge3d.merge.places import complete
from merge3d.merge.signals import Signals
from merge3d.meter import Report, StageTimer, ignore
from merge3d.scene import Scene


@dataclass(kw_only=True)
class PendingScene(FrameResults):
    """A scene on its way to its signals."""

    retention: float  # the encoders'
    guided: bool  # whether the geometry is needed
    scored: bool  # and its scores
    known: Signals | None = None

    @property
    def unseen(self) -> int:
        """The frames that the tower may have to see. Below 1, the guide has yet to choose them."""
        stage = "2d" if self.retention == 1 else "3d"
        return sum(task.stage == stage for task in self.missing)

    def geometry_tasks(self) -> list[FrameTask]:
        frames = zip(self.scene.pixel_shapes, self.scene.digests, strict=True)
        return [FrameTask("3d", self.retention, *frame) for frame in frames]

    def tower_tasks(self, shares: list[float]) -> list[FrameTask]:
        frames = zip(shares, self.scene.pixel_shapes, self.scene.digests, strict=True)
        return [FrameTask("2d", share, shape, digest) for share, shape, digest in frames if share]


class Pipeline:
    def __init__(self, backbone: Backbone, cache_bytes: int, report: Report = ignore) -> None:
        self.backbone, self.report = backbone, report
        self.cache: ByteCache[Any] = ByteCache(cache_bytes)  # on the backbone's device
        self.frames = FrameRunner(backbone, self.cache, report)

    def start(
        self,
        scene: Scene,
        retention: float,
        guided: bool,
        scored: bool,
        early: FrameResults | None = None,
    ) -> PendingScene:
        """Gather what the cache holds, and share the work that began `early`."""
        timer = StageTimer(self.backbone.device, self.report)
        pending = PendingScene(scene, timer, retention=retention, guided=guided, scored=scored)
        if early:
            pending.found, pending.timer = early.found, early.timer
        known: Signals | None = self.cache.get((scene.digests, retention, scene.whole))
        if known and known.holds(guided, scored):
            self.report("scene_cache_hits", 1)
            pending.known = known
            return pending
        if retention == 1:  # first, so that a GPU has started on it when the guide joins in
            self.frames.request(pending, pending.tower_tasks([1] * len(scene.views)))
        if guided:
            self.frames.request(pending, pending.geometry_tasks())
        return pending

    def start_early(self, pending: PendingScene) -> None:
        """For a scene that is growing: gather the first stage of the frames that it has so far."""
        if pending.retention == 1:
            self.frames.request(pending, pending.tower_tasks([1] * len(pending.scene.views)))
        else:
            self.frames.request(pending, pending.geometry_tasks())

    def encode(self, pending: PendingScene, waiting: Waiting = tuple) -> Steps[Signals]:
        signals = pending.known or (yield from self._encode(pending, waiting))
        scene = pending.scene
        if scene.points is None:
            return signals
        # Added last, so that what is cached depends on pixels alone.
        return replace(signals, places=complete(scene.points, scene.grids, signals.key_2d))

    def _encode(self, pending: PendingScene, waiting: Waiting) -> Steps[Signals]:
        backbone, scene, retention = self.backbone, pending.scene, pending.retention
        shares = [1.0] * len(scene.views)
        yield from self.frames.complete(pending, waiting)
        if pending.guided:
            (states,) = pending.columns(pending.geometry_tasks())
            self.frames.guide_lane.hand_over(states)
        if retention < 1:
            descriptors = unit(backbone.geometry.descriptors(states, scene.grids))
            count = len(scene.views) - scene.whole
            budgeted = descriptors[: scene.tokens - scene.whole_tokens]
            frames = scene.grids[:count], scene.digests[:count]
            shares = budget.allot(budgeted, *frames, retention, backbone.tower.costs)
            shares += [1.0] * scene.whole
            self.frames.request(pending, pending.tower_tasks(shares))
            yield from self.frames.complete(pending, waiting)

        features, keys, scores = pending.columns(pending.tower_tasks(shares))
        score = Later(lambda: torch.cat(list(map(now, scores))), 0)
        seen = Encoding(torch.cat(features), torch.cat(keys), score)
        if not all(shares):
            sources = budget.sources(descriptors, scene.grids, shares)
            seen = seen.map(lambda x: x[sources])
        geometry = Encoding(seen.key[:, :0], seen.key[:, :0], None)
        if pending.guided:
            steps = backbone.geometry(states, scene.grids, retention, pending.scored)
            geometry = yield from pending.timer.timed("3d", steps)
        fused = seen.features + geometry.features if backbone.fuses else seen.features
        signals = Signals(
            fused, seen.score, seen.key, geometry.features, geometry.score, geometry.key
        )
        if retention < 1:
            each = torch.tensor(shares).repeat_interleave(torch.tensor(scene.grids).prod(1))
            signals = replace(signals, shares=to_device(each, backbone.device))
        self.cache.put((scene.digests, retention, scene.whole), signals, signals.nbytes)
        pending.timer.flush()
        self.report("scenes_encoded", 1)
        return signals
