"""Frames to merged tokens, never encoding a scene or a frame twice."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig

from merge3d.backbones import backbone_class
from merge3d.backbones.base import Backbone
from merge3d.cache import ByteCache
from merge3d.layers.weights import Weights, read_checkpoint
from merge3d.media.files import PathLike, scene_files
from merge3d.media.limits import Limits
from merge3d.media.reader import Reader
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.signals import Encoding, Signals
from merge3d.options import Options
from merge3d.scene import Scene
from merge3d.stats import Stats
from merge3d.terms import InputError

GPU_BATCH = 16  # frames per pass. A CPU takes one at a time, which stays in its cache.


@dataclass(frozen=True)
class Merged:
    tokens: Tensor  # [K, D], in the language model's embedding space
    plan: Plan


@dataclass(frozen=True)
class _FrameWork:
    """All that depends on one frame alone, and so can serve any scene that holds it."""

    semantic: Encoding  # [1, T, ...]
    state: Tensor  # [1, patches, C]: the geometry encoder's input to its cross-frame stage


class Encoder:
    def __init__(self, backbone: Backbone, cache_bytes: int = 2**31) -> None:
        self.backbone = backbone
        self.cache: ByteCache[Any] = ByteCache(cache_bytes)  # in host memory
        self.stats = Stats(backbone.device)

    @classmethod
    def load(cls, model: str, device: str | None = None, dtype: torch.dtype | None = None) -> Self:
        """The encoders of a hub model or a folder: bfloat16 on a GPU, or else float32."""
        where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        dtype = dtype or (torch.float32 if where.type == "cpu" else torch.bfloat16)
        config = AutoConfig.from_pretrained(model)
        return cls(backbone_class(config)(config, Weights(read_checkpoint(model), where, dtype)))

    def __call__(self, paths: PathLike | Iterable[PathLike], **options: Any) -> Merged:
        """Merge the scene in some images, a folder or a video. See `Options` for the keywords."""
        parsed = Options.parse(options)
        return self.merge(self.read(paths, parsed), parsed)

    def read(self, paths: PathLike | Iterable[PathLike], options: Options | None = None) -> Scene:
        options = options or Options()
        self.backbone.layout.check(options.fit)
        if options.frame_labels:
            raise InputError("frame_labels adds text to a prompt, and the library builds none")
        files = scene_files(paths)
        if not files:
            raise InputError("a scene needs at least one frame")
        limits = Limits(max_frames=Limits().video_frames * len(files))
        with ExitStack() as stack:
            sources = [stack.enter_context(path.open("rb")) for path in files]
            read = Reader(self.backbone.layout, limits, cache_bytes=0).read(sources)
        return Scene.of([frame for frames in read for frame in frames], options.fit)

    @torch.inference_mode()
    def merge(self, scene: Scene, options: Options) -> Merged:
        signals = self.signals(scene, options)
        with self.stats.timed("merge"):
            plan = decide(signals, options)
            return Merged(plan.apply(signals.fused), plan)

    @torch.inference_mode()
    def signals(self, scene: Scene, options: Options) -> Signals:
        device, retention = self.backbone.device, options.encoder_retention
        scored = options.method == "visionzip-3d" and options.retention < 1
        key = scene.digests, retention
        known: Signals | None = self.cache.get(key)
        if known and not (scored and known.score_3d is None):
            self.stats.add("scene_cache_hits")
            return known.to(device)

        frames = self._frame_work(scene, retention)
        with self.stats.timed("3d"):
            states = torch.cat([frame.state.to(device) for frame in frames])
            geometry = self.backbone.encode_3d(states, retention, scored)
        semantic = Encoding.cat([frame.semantic.map(lambda x: x.to(device)) for frame in frames])
        semantic, geometry = (e.map(lambda x: x.flatten(0, 1)) for e in (semantic, geometry))
        assert semantic.score is not None
        fused = self.backbone.fuse(semantic.features, geometry.features)
        signals = Signals(
            fused, semantic.score, semantic.key, geometry.features, geometry.score, geometry.key
        )
        self.stats.add("scenes_encoded")
        self.cache.put(key, signals.to("cpu"), signals.nbytes)
        return signals

    def _frame_work(self, scene: Scene, retention: float) -> list[_FrameWork]:
        work = {digest: self.cache.get((digest, retention)) for digest in scene.digests}
        missing = [scene.digests.index(digest) for digest, found in work.items() if found is None]
        self.stats.add("frame_cache_hits", len(scene.digests) - len(missing))
        self.stats.add("frames_encoded", len(missing))
        step = 1 if self.backbone.device.type == "cpu" else GPU_BATCH
        for start in range(0, len(missing), step):
            batch = missing[start : start + step]
            pixels = scene.pixels[batch].to(self.backbone.device)
            with self.stats.timed("2d"):
                semantic = self.backbone.encode_2d(pixels, retention)
            with self.stats.timed("3d"):
                states = self.backbone.embed_3d(pixels, retention)
            for row, index in enumerate(batch):
                work[scene.digests[index]] = frame = _row(semantic, states, row, None)
                key, nbytes = (scene.digests[index], retention), frame.semantic.nbytes
                self.cache.put(key, _row(semantic, states, row, "cpu"), nbytes + frame.state.nbytes)
        return [done for digest in scene.digests if (done := work[digest])]


def _row(semantic: Encoding, states: Tensor, row: int, device: str | None) -> _FrameWork:
    def take(x: Tensor) -> Tensor:
        return x[row : row + 1].to(device)

    return _FrameWork(semantic.map(take), take(states))
