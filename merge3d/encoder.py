"""Frames to merged tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from merge3d.backbones import family_of
from merge3d.backbones.backbone import Backbone
from merge3d.capture.cameras import checked
from merge3d.capture.formats import Sources, read_views
from merge3d.capture.reading import read_shown
from merge3d.drafts import Draft, Drafts
from merge3d.errors import InputError
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, default_dtype, fingerprint, read_checkpoint
from merge3d.media.files import PathLike, lazy
from merge3d.media.limits import Limits
from merge3d.media.reader import File, Reader
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.signals import Signals
from merge3d.merge.tuned import Merger
from merge3d.meter import Report, ignore
from merge3d.options import TUNED, Options
from merge3d.scene import Scene


@dataclass(frozen=True)
class Merged:
    tokens: Tensor  # [K, D], in the language model's embedding space
    plan: Plan

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.tokens, *vars(self.plan).values()) if x is not None)


class Encoder:
    def __init__(
        self,
        backbone: Backbone,
        cache_bytes: int = 2**31,
        report: Report = ignore,
        merger: Merger | None = None,
    ) -> None:
        self.backbone, self.report = backbone, report
        self.merger = merger.to(backbone.device) if merger else None
        self.drafts = Drafts(backbone, cache_bytes, report)

    @classmethod
    def load(
        cls,
        model: str,
        device: str | None = None,
        dtype: torch.dtype | None = None,
        merger: PathLike | None = None,
        **parts: Any,
    ) -> Self:
        """The encoders of a hub model or a folder: in 16 bits on a GPU, or else in float32.

        `merger`, and the `parts` geometry, geometry_model and frame_tokens, are as on the server.
        """
        where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        config = AutoConfig.from_pretrained(model)
        tensors = read_checkpoint(model)
        tuned = Merger.load(Path(merger), fingerprint(tensors)) if merger else None
        weights = Weights(tensors, where, dtype or default_dtype(where))
        return cls(Backbone(family_of(config), config, weights, **parts), merger=tuned)

    def __call__(self, paths: Sources, **options: Any) -> Merged:
        """Merge images, a folder, a capture or a video. See `Options` for the keywords."""
        parsed = Options.parse(({"method": TUNED} if self.merger else {}) | options)
        return self.merge(self.signals(self.read(paths, parsed), parsed), parsed)

    def read(self, paths: Sources, options: Options | None = None) -> Scene:
        options, layout = options or Options(), self.backbone.layout
        layout.check(options.fit)
        if options.frame_labels:
            raise InputError("frame_labels adds text to a prompt, and the library builds none")
        given = (
            list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
        )
        if not (views := read_views(given)):
            raise InputError("a scene needs at least one frame")
        files = [File(lazy(v.picture), v.picture.name, len(views) == 1) for v in views]
        cameras = checked([view.camera for view in views], [file.name for file in files])
        ranges = [
            (lazy(view.depth), camera) if view.depth and camera else None
            for view, camera in zip(views, cameras, strict=True)
        ]
        # Files that are listed one by one are all meant to be seen.
        most = (
            Limits().max_frames if len(views) > len(given) else Limits().video_frames * len(views)
        )
        limits = Limits(max_frames=most, max_scene_frames=Limits().video_frames * len(views))
        reader = Reader(layout, limits, cache_bytes=2**28)
        thinned = bool(options.keyframes or len(views) > most or any(ranges))
        _, frames = read_shown(reader, files, ranges, options.keyframes, thinned)
        return replace(layout.scene(list(frames.values()), options.fit), keyframes=tuple(frames))

    @torch.inference_mode()
    def signals(self, scene: Scene, options: Options) -> Signals:
        return finish(self.drafts.encode(self.draft(scene, options)))

    @torch.inference_mode()
    def merge(self, signals: Signals, options: Options) -> Merged:
        plan = decide(signals, options)
        if options.method != TUNED:
            return Merged(plan.apply(signals.fused), plan)
        if not self.merger:
            raise InputError(f"the method {TUNED} needs a merger: see `merge3d tune`")
        return Merged(self.merger(signals, plan), plan)

    def draft(self, scene: Scene, options: Options) -> Draft:
        guided = self.needs_geometry(scene, options)
        return self.drafts.start(scene, options.encoder_retention, guided, options.needs_3d_scores)

    def needs_geometry(self, scene: Scene, options: Options) -> bool:
        """Measured depth steers a merge better than a guide, which then need not run."""
        steers = options.retention < 1 and (scene.points is None or options.needs_3d_scores)
        return self.backbone.fuses or options.encoder_retention < 1 or steers
