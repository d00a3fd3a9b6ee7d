"""A scene to its signals, a layer at a time, never encoding a scene or a frame twice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from merge3d import budget
from merge3d.backbones.backbone import Backbone
from merge3d.cache import ByteCache
from merge3d.layers.encoding import Encoding, to_device
from merge3d.layers.similarity import unit
from merge3d.layers.steps import Steps
from merge3d.merge.places import complete
from merge3d.merge.signals import Signals
from merge3d.meter import Clock, Report, ignore
from merge3d.scene import Scene, Shape


class Part(NamedTuple):
    """Work that depends on one frame alone, and so can serve any scene that holds it."""

    stage: Literal["2d", "3d"]  # the tower's tokens, or the state from `Geometry.embed`
    share: float
    digest: str


@dataclass
class Draft:
    """A scene on its way to its signals. What it has found is safe from eviction."""

    scene: Scene
    retention: float  # the encoders'
    guided: bool  # whether the geometry is needed
    scored: bool  # and its scores
    clock: Clock
    known: Signals | None = None
    parts: dict[Part, tuple[Tensor, ...] | None] = field(default_factory=dict)

    @property
    def missing(self) -> list[Part]:
        return [part for part, found in self.parts.items() if found is None]

    def shape(self, part: Part) -> Shape:
        return self.scene.shapes[self.scene.digests.index(part.digest)]

    @property
    def unseen(self) -> int:
        """The frames that the tower may have to see. Below 1, the guide has yet to choose them."""
        return sum(part.stage == ("2d" if self.retention == 1 else "3d") for part in self.missing)


class Drafts:
    def __init__(self, backbone: Backbone, cache_bytes: int, report: Report = ignore) -> None:
        self.backbone, self.report = backbone, report
        self.cache: ByteCache[Any] = ByteCache(cache_bytes)  # on the backbone's device

    def start(self, scene: Scene, retention: float, guided: bool, scored: bool) -> Draft:
        """Gather what the cache holds."""
        draft = Draft(scene, retention, guided, scored, Clock(self.backbone.device, self.report))
        known: Signals | None = self.cache.get((scene.digests, retention))
        if known and known.holds(draft.guided, scored):
            self.report("scene_cache_hits", 1)
            draft.known = known
            return draft
        if retention == 1:  # first: a GPU works on it while the guide's small steps are queued
            self._want(draft, self._views(draft, [1] * len(scene.views)))
        if draft.guided:
            self._want(draft, self._states(draft))
        return draft

    def encode(
        self, draft: Draft, waiting: Callable[[], Iterable[Draft]] = tuple
    ) -> Steps[Signals]:
        """Drafts that are `waiting` fill up this one's batches, and get the frames they share."""
        signals = draft.known or (yield from self._encode(draft, waiting))
        if (scene := draft.scene).points is None:
            return signals
        # Added last, so that what is cached depends on pixels alone.
        return replace(signals, places=complete(scene.points, scene.grids, signals.key_2d))

    def _encode(self, draft: Draft, waiting: Callable[[], Iterable[Draft]]) -> Steps[Signals]:
        backbone, scene = self.backbone, draft.scene
        clock, shares = draft.clock, [1.0] * len(scene.views)
        yield from self._complete(draft, waiting)
        if draft.guided:
            (states,) = self._columns(draft, self._states(draft))
        if draft.retention < 1:
            looks = unit(backbone.geometry.looks(states, scene.grids))
            shares = budget.allot(looks, scene.grids, scene.digests, draft.retention)
            shares = shares if backbone.groups else [float(share > 0) for share in shares]
            self._want(draft, self._views(draft, shares))
            yield from self._complete(draft, waiting)

        seen = Encoding(*map(torch.cat, self._columns(draft, self._views(draft, shares))))
        if not all(shares):
            sources = budget.sources(looks, scene.grids, shares)
            seen = seen.map(lambda x: x[sources])
        geometry = Encoding(seen.key[:, :0], seen.key[:, :0], None)
        if draft.guided:
            steps = backbone.geometry(states, scene.grids, draft.retention, draft.scored)
            geometry = yield from clock.timed("3d", steps)
        fused = seen.features + geometry.features if backbone.fuses else seen.features
        assert seen.score is not None
        signals = Signals(
            fused, seen.score, seen.key, geometry.features, geometry.score, geometry.key
        )
        if draft.retention < 1:
            each = torch.tensor(shares).repeat_interleave(torch.tensor(scene.grids).prod(1))
            signals = replace(signals, shares=to_device(each, backbone.device))
        self.cache.put((scene.digests, draft.retention), signals, signals.nbytes)
        clock.flush()
        self.report("scenes_encoded", 1)
        return signals

    def _states(self, draft: Draft) -> list[Part]:
        return [Part("3d", draft.retention, digest) for digest in draft.scene.digests]

    def _views(self, draft: Draft, shares: list[float]) -> list[Part]:
        pairs = zip(shares, draft.scene.digests, strict=True)
        return [Part("2d", share, digest) for share, digest in pairs if share]

    def _want(self, draft: Draft, parts: list[Part]) -> None:
        draft.parts |= {part: self.cache.get(part) for part in parts}
        if parts[0].stage == "2d":
            self.report("frame_cache_hits", len(parts) - len(set(parts) & set(draft.missing)))

    def _columns(self, draft: Draft, parts: list[Part]) -> list[tuple[Tensor, ...]]:
        return list(zip(*(draft.parts[part] or () for part in parts), strict=True))

    def _complete(self, draft: Draft, waiting: Callable[[], Iterable[Draft]]) -> Steps[None]:
        while missing := draft.missing:
            kind = missing[0].stage, missing[0].share, draft.shape(missing[0])
            scenes = {
                part: other.scene
                for other in (draft, *waiting())
                for part in other.missing
                if (part.stage, part.share, other.shape(part)) == kind
            }
            batch = dict(islice(scenes.items(), self.backbone.batch))
            pixels = [scene.pixels(scene.digests.index(p.digest)) for p, scene in batch.items()]
            pixels = [to_device(frame, self.backbone.device) for frame in pixels]
            steps = self._run(missing[0], torch.stack(pixels))
            columns = yield from draft.clock.timed(kind[0], steps)
            for index, part in enumerate(batch):
                found = tuple(x[index].clone() for x in columns)
                self.cache.put(part, found, sum(x.nbytes for x in found))
                for other in (draft, *waiting()):
                    if part in other.parts:
                        other.parts[part] = found
            draft.clock.flush()
            if kind[0] == "2d":
                self.report("frames_encoded", len(batch))

    def _run(self, part: Part, pixels: Tensor) -> Steps[Iterable[Tensor]]:
        if part.stage == "3d":
            rows, columns = (side // self.backbone.layout.cell for side in pixels.shape[2:])
            return [(yield from self.backbone.geometry.embed(pixels, (rows, columns), part.share))]
        return vars((yield from self.backbone.tower(pixels, part.share))).values()
