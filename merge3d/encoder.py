"""Frames to merged tokens."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from merge3d.backbones import family_of
from merge3d.backbones.backbone import Backbone
from merge3d.budget import retention_for
from merge3d.capture.formats import Sources, read_files
from merge3d.capture.formats.reading import CaptureOptions, Reading
from merge3d.capture.loader import Loader
from merge3d.capture.reader import Files, Reader
from merge3d.capture.sent import opened
from merge3d.capture.sequence import FrameList, FrameSequence
from merge3d.errors import InputError, NotFoundError
from merge3d.index.local import LocalIndex
from merge3d.index.model import CHECKPOINT
from merge3d.index.objects.detector import DETECTOR
from merge3d.index.objects.finder import Distance
from merge3d.index.objects.measuring import Measurement, Measurer
from merge3d.index.objects.questions import read_questions
from merge3d.index.objects.thing import Thing
from merge3d.index.search import Match
from merge3d.layers.later import now
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, default_dtype, fingerprint, read_checkpoint
from merge3d.media.files import PathLike, warn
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
        index_model: str = CHECKPOINT,
        detector_model: str = DETECTOR,
        vocabulary: str | None = None,
    ) -> None:
        self.backbone, self.report = backbone, report
        self._index_models = index_model, detector_model, vocabulary
        self.merger = merger.to(backbone.device) if merger else None
        self.pipeline = Pipeline(backbone, cache_bytes, report)

    @classmethod
    def load(
        cls,
        model: str,
        device: str | None = None,
        dtype: torch.dtype | None = None,
        merger: PathLike | None = None,
        index_model: str = CHECKPOINT,
        detector_model: str = DETECTOR,
        vocabulary: str | None = None,
        **parts: Any,
    ) -> Self:
        """The encoders of a hub model or a folder: in 16 bits on a GPU, or else in float32.

        The other arguments, and the `parts` geometry, geometry_model and frame_tokens, are as on
        the server.
        """
        where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        config = AutoConfig.from_pretrained(model)
        tensors = read_checkpoint(model)
        tuned = Merger.load(Path(merger), fingerprint(tensors)) if merger else None
        weights = Weights(tensors, where, dtype or default_dtype(where))
        return cls(
            Backbone(family_of(config), config, weights, **parts),
            merger=tuned,
            index_model=index_model,
            detector_model=detector_model,
            vocabulary=vocabulary,
        )

    def __call__(self, paths: Sources, **options: Any) -> Merged:
        """Merge images, a folder, a capture or a video. See `Options` for the keywords.

        Those of `CaptureOptions` say how a capture is read.
        """
        stated = {name: options.pop(name) for name in CaptureOptions.model_fields.keys() & options}
        parsed = Options.parse(({"method": TUNED} if self.merger else {}) | options)
        return self.merge(self.signals(self.read(paths, parsed, **stated), parsed), parsed)

    def read(self, paths: Sources, options: Options | None = None, **stated: Any) -> Scene:
        options, layout = options or Options(), self.backbone.layout
        layout.check(options)
        if options.frame_labels:
            raise InputError("frame_labels adds text to a prompt, and the library builds none")
        if options.measure:
            raise InputError("measure adds text to a prompt: call `measure` for that text")
        if options.focus or options.show:
            raise InputError("focus and show add frames to a question: use `search` to find some")
        files, listed = self._files(paths, stated)
        every = Limits().video_frames * len(files)  # a program may load as many as it likes
        limits = Limits(max_frames=every if listed else Limits().max_frames, max_scene_frames=every)
        loader = Loader(Reader(layout, limits, cache_bytes=2**28))
        loaded = loader.load([files], options.model_copy(update={"focus": 0}), listed)
        if loaded.fault:
            warn(f"the capture has no metres: {loaded.fault}")
        return loaded.scene

    def search(self, paths: Sources, text: str, limit: int = 10, **stated: Any) -> list[Match]:
        """The frames that match a text, best first. Their vectors are kept for the next search."""
        frames = self._frames(paths, stated)
        return self._lookup.index.search(
            FrameSequence([frames], [frames.revision()[1]]), text, limit
        )

    def objects(self, paths: Sources, text: str | None = None, **stated: Any) -> list[Thing]:
        """The objects that a text names, best first. With none, an inventory."""
        finder, frames = self._lookup.finder, self._frames(paths, stated)
        return finder.inventory(frames) if text is None else finder.find(frames, text)

    def distance(self, paths: Sources, first: str, second: str, **stated: Any) -> Distance:
        """Between the nearest surfaces of two objects, each named by a text or by its id."""
        return self._lookup.finder.distance(self._frames(paths, stated), first, second)

    def measure(self, paths: Sources, question: str, **stated: Any) -> list[Measurement]:
        """What the server would measure for this question."""
        frames, (asked,) = self._frames(paths, stated), read_questions([question])
        if reason := frames.verdict().reason:
            raise NotFoundError(f"the scene has no metres: {reason}")
        return Measurer(self._lookup.finder, frames, asked, None).measure()

    @cached_property
    def _lookup(self) -> LocalIndex:
        backbone = self.backbone
        reader = Reader(backbone.layout, Limits(), cache_bytes=2**29)
        return LocalIndex(reader, backbone.device, backbone.batch, *self._index_models)

    def _frames(self, paths: Sources, stated: dict[str, Any]) -> FrameList:
        return FrameList(self._lookup.reader.to_store(self._files(paths, stated)[0], prepare=False))

    def _files(self, paths: Sources, stated: dict[str, Any]) -> tuple[Files, bool]:
        """And whether they were listed one by one, with no folder among them."""
        given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        found = read_files(given, Reading(CaptureOptions.parse(stated)))
        if not found:
            raise InputError("a scene needs at least one frame")
        return opened(found), len(found) == len(given)

    @torch.inference_mode()
    def signals(self, scene: Scene, options: Options) -> Signals:
        signals = finish(self.pipeline.encode(self.start(scene, options)))
        return replace(signals, score_2d=now(signals.score_2d))

    @torch.inference_mode()
    def merge(self, signals: Signals, options: Options, whole: int = 0) -> Merged:
        """The last `whole` tokens stay as they are."""
        if whole:
            merged = self.merge(signals.map(lambda x: x[:-whole]), options)
            return Merged(
                torch.cat([merged.tokens, signals.fused[-whole:]]), merged.plan.plus(whole)
            )
        plan = decide(signals, options)
        if options.method != TUNED:
            return Merged(plan.apply(signals.fused), plan)
        if not self.merger:
            raise InputError(f"the method {TUNED} needs a merger: see `merge3d tune`")
        return Merged(self.merger(signals, plan), plan)

    def start(
        self, scene: Scene, options: Options, early: PendingScene | None = None
    ) -> PendingScene:
        guided = self.needs_geometry(scene, options)
        retention = retention_for(scene, options.encoder_retention)
        return self.pipeline.start(scene, retention, guided, options.needs_3d_scores, early)

    def needs_geometry(self, scene: Scene, options: Options) -> bool:
        """Measured depth steers a merge better than a guide, which then need not run."""
        steers = options.retention < 1 and (scene.points is None or options.needs_3d_scores)
        return self.backbone.fuses or retention_for(scene, options.encoder_retention) < 1 or steers
