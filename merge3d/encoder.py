"""Frames to merged tokens, never encoding a scene or a frame twice."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from merge3d.backbones import backbone_class
from merge3d.backbones.backbone import Backbone, FrameWork
from merge3d.cache import ByteCache
from merge3d.errors import InputError
from merge3d.layers.steps import Steps, finish
from merge3d.layers.weights import Weights, default_dtype, read_checkpoint
from merge3d.media.files import PathLike, scene_files
from merge3d.media.limits import Limits
from merge3d.media.reader import Reader
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.signals import Signals
from merge3d.meter import Clock, Report, ignore
from merge3d.options import Options
from merge3d.scene import Scene


@dataclass(frozen=True)
class Merged:
    tokens: Tensor  # [K, D], in the language model's embedding space
    plan: Plan

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.tokens, *vars(self.plan).values()) if x is not None)

    def to(self, device: str) -> Self:
        moved = {k: x.to(device) for k, x in vars(self.plan).items() if x is not None}
        return type(self)(self.tokens.to(device), Plan(**moved))


@dataclass
class Draft:
    """A scene on its way to its signals. What it has found is safe from eviction."""

    scene: Scene
    retention: float  # the encoders'
    scored: bool  # whether the 3D scores are needed
    known: Signals | None
    frames: dict[str, FrameWork | None]  # by digest

    @property
    def missing(self) -> list[str]:
        return [digest for digest, work in self.frames.items() if work is None]


class Encoder:
    def __init__(
        self, backbone: Backbone, cache_bytes: int = 2**31, report: Report = ignore
    ) -> None:
        self.backbone, self.report = backbone, report
        self.cache: ByteCache[Any] = ByteCache(cache_bytes)  # in host memory

    @classmethod
    def load(cls, model: str, device: str | None = None, dtype: torch.dtype | None = None) -> Self:
        """The encoders of a hub model or a folder: in 16 bits on a GPU, or else in float32."""
        where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        config = AutoConfig.from_pretrained(model)
        weights = Weights(read_checkpoint(model), where, dtype or default_dtype(where))
        return cls(backbone_class(config)(config, weights))

    def __call__(self, paths: PathLike | Iterable[PathLike], **options: Any) -> Merged:
        """Merge the scene in some images, a folder or a video. See `Options` for the keywords."""
        parsed = Options.parse(options)
        return self.merge(self.signals(self.read(paths, parsed), parsed), parsed)

    def read(self, paths: PathLike | Iterable[PathLike], options: Options | None = None) -> Scene:
        options, layout = options or Options(), self.backbone.layout
        layout.check(options.fit)
        if options.frame_labels:
            raise InputError("frame_labels adds text to a prompt, and the library builds none")
        files = scene_files(paths)
        if not files:
            raise InputError("a scene needs at least one frame")
        limits = Limits(max_frames=Limits().video_frames * len(files))
        with ExitStack() as stack:
            sources = [stack.enter_context(path.open("rb")) for path in files]
            read = Reader(layout, limits, cache_bytes=0).read(sources)
        return layout.scene([frame for frames in read for frame in frames], options.fit)

    def signals(self, scene: Scene, options: Options) -> Signals:
        return finish(self.encode(self.draft(scene, options)))

    @torch.inference_mode()
    def merge(self, signals: Signals, options: Options) -> Merged:
        plan = decide(signals, options)
        return Merged(plan.apply(signals.fused), plan)

    def draft(self, scene: Scene, options: Options) -> Draft:
        """Gather what the cache holds."""
        retention, scored = options.encoder_retention, options.needs_3d_scores
        known: Signals | None = self.cache.get((scene.digests, retention))
        if known and not (scored and known.score_3d is None):
            self.report("scene_cache_hits", 1)
            return Draft(scene, retention, scored, known, {})
        frames = {digest: self.cache.get((digest, retention)) for digest in scene.digests}
        draft = Draft(scene, retention, scored, None, frames)
        self.report("frame_cache_hits", len(scene.digests) - len(draft.missing))
        return draft

    def encode(
        self, draft: Draft, waiting: Callable[[], Iterable[Draft]] = tuple
    ) -> Steps[Signals]:
        """Drafts that are `waiting` fill up this one's batches, and get the frames they share."""
        if draft.known:
            return draft.known.to(self.backbone.device)
        clock = Clock(self.backbone.device, self.report)
        kind = draft.retention, draft.scene.height

        def alike() -> list[Draft]:
            return [d for d in (draft, *waiting()) if (d.retention, d.scene.height) == kind]

        while draft.missing:
            scenes = {digest: other.scene for other in alike() for digest in other.missing}
            batch = list(islice(scenes, self.backbone.batch))
            pixels = torch.stack([scenes[x].pixels(scenes[x].digests.index(x)) for x in batch])
            done = yield from self.backbone.frames(pixels, draft.retention, clock)
            for digest, work in zip(batch, done, strict=True):
                self.cache.put((digest, draft.retention), work, work.nbytes)
                for other in alike():
                    if digest in other.frames:
                        other.frames[digest] = work
            clock.flush()
            self.report("frames_encoded", len(batch))

        frames = [found for digest in draft.scene.digests if (found := draft.frames[digest])]
        signals = yield from self.backbone.signals(frames, draft.retention, draft.scored, clock)
        self.cache.put((draft.scene.digests, draft.retention), signals.to("cpu"), signals.nbytes)
        clock.flush()
        self.report("scenes_encoded", 1)
        return signals
