"""Frames to merged tokens."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from merge3d.backbones import backbone_class
from merge3d.backbones.backbone import Backbone
from merge3d.drafts import Draft, Drafts
from merge3d.errors import InputError
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, default_dtype, read_checkpoint
from merge3d.media.files import PathLike, scene_files
from merge3d.media.limits import Limits
from merge3d.media.reader import File, Reader
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.signals import Signals
from merge3d.meter import Report, ignore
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


class Encoder:
    def __init__(
        self, backbone: Backbone, cache_bytes: int = 2**31, report: Report = ignore
    ) -> None:
        self.backbone, self.report = backbone, report
        self.drafts = Drafts(backbone, cache_bytes, report)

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
            lone = len(files) == 1
            sources = [File(stack.enter_context(p.open("rb")), p.name, lone) for p in files]
            read = Reader(layout, limits, cache_bytes=0).read(sources)
        return layout.scene([frame for frames in read for frame in frames], options.fit)

    @torch.inference_mode()
    def signals(self, scene: Scene, options: Options) -> Signals:
        return finish(self.drafts.encode(self.draft(scene, options)))

    @torch.inference_mode()
    def merge(self, signals: Signals, options: Options) -> Merged:
        plan = decide(signals, options)
        return Merged(plan.apply(signals.fused), plan)

    def draft(self, scene: Scene, options: Options) -> Draft:
        merged, scored = options.retention < 1, options.needs_3d_scores
        return self.drafts.start(scene, options.encoder_retention, merged, scored)
