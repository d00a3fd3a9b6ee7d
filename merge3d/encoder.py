"""Frames to merged tokens."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from merge3d.backbones import family_of
from merge3d.backbones.backbone import Backbone
from merge3d.capture.cameras import checked
from merge3d.capture.formats import Sources, read_files
from merge3d.capture.loader import Loader
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, default_dtype, fingerprint, read_checkpoint
from merge3d.media.files import PathLike, lazy
from merge3d.media.limits import Limits
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.signals import Signals
from merge3d.merge.tuned import Merger
from merge3d.meter import Report, ignore
from merge3d.options import TUNED, Options
from merge3d.pipeline import PendingScene, Pipeline
from merge3d.scene import Scene


@dataclass(frozen=True)
class Merged:
    tokens: Tensor  # [K, D], in the language model's embedding space
    plan: Plan

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.plan.nbytes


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
        self.pipeline = Pipeline(backbone, cache_bytes, report)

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
        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        found = read_files(given)
        if not found:
            raise InputError("a scene needs at least one frame")
        names = [file.picture.name for file in found]
        cameras = checked([file.camera for file in found], names)
        files = []
        for file, camera, name in zip(found, cameras, names, strict=True):
            depth = lazy(file.depth) if file.depth and file.camera else None
            files.append(
                SentFile[IO[bytes]](lazy(file.picture), depth, camera, name, len(found) == 1)
            )
        listed = len(found) == len(given)  # no folder was among them
        every = Limits().video_frames * len(found)  # a program may load as many as it likes
        limits = Limits(max_frames=every if listed else Limits().max_frames, max_scene_frames=every)
        return Loader(layout, limits, cache_bytes=2**28).load([files], options, listed).scene

    @torch.inference_mode()
    def signals(self, scene: Scene, options: Options) -> Signals:
        return finish(self.pipeline.encode(self.start(scene, options)))

    @torch.inference_mode()
    def merge(self, signals: Signals, options: Options) -> Merged:
        plan = decide(signals, options)
        if options.method != TUNED:
            return Merged(plan.apply(signals.fused), plan)
        if not self.merger:
            raise InputError(f"the method {TUNED} needs a merger: see `merge3d tune`")
        return Merged(self.merger(signals, plan), plan)

    def start(self, scene: Scene, options: Options) -> PendingScene:
        guided = self.needs_geometry(scene, options)
        return self.pipeline.start(
            scene, options.encoder_retention, guided, options.needs_3d_scores
        )

    def needs_geometry(self, scene: Scene, options: Options) -> bool:
        """Measured depth steers a merge better than a guide, which then need not run."""
        steers = options.retention < 1 and (scene.points is None or options.needs_3d_scores)
        return self.backbone.fuses or options.encoder_retention < 1 or steers
