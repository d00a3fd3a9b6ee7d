"""All the frames of a request, with the text between them, as one vLLM multimodal item.

vLLM encodes and caches each item alone, but the geometry encoder and the top-K span all frames.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from blake3 import blake3
from vllm.inputs import mm_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    MultiModalSharedField,
    PlaceholderRange,
)
from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataItems
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo

from merge3d.backbones import backbone_class
from merge3d.backbones.base import Layout
from merge3d.options import Options
from merge3d.scene import Frame, Scene
from merge3d.terms import InputError, kept_count
from merge3d_server.job import Job
from merge3d_server.settings import Settings


class SceneInfo(BaseProcessingInfo):
    @cached_property
    def layout(self) -> Layout:
        config = self.get_hf_config()
        return backbone_class(config).layout_class(config)

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        return {"image": seq_len}  # the text between frames counts too

    def parse_mm_data(self, mm_data: Mapping[str, Any], *, validate: bool = True) -> Any:
        frames = mm_data.get("image")
        if not (isinstance(frames, list) and all(isinstance(f, Frame) for f in frames)):
            raise InputError("frames must be sent as parts of chat messages")
        return MultiModalDataItems({"image": ImageProcessorItems(frames)})


class SceneProcessor(BaseMultiModalProcessor):
    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        """Anything that could make the worker raise, and so end the server, is refused here."""
        layout = self.info.layout
        frames = inputs.mm_data_items["image"].get_all()
        options = Options.parse(inputs.hf_processor_mm_kwargs)
        ids = layout.wrap(inputs.prompt, self.info.get_tokenizer())
        if (markers := ids.count(layout.frame_id)) != len(frames):
            raise InputError(f"the prompt marks {markers} frames, but {len(frames)} were sent")
        scene = Scene.of(frames, options.fit)
        end = layout.expand(ids, scene.height).end
        if end > (limit := self.info.get_hf_config().get_text_config().max_position_embeddings):
            raise InputError(
                f"the prompt is too long: it spans {end} positions and the model has {limit}. "
                "Merging does not shorten that span: send fewer frames or less text"
            )
        return self._one_item(ids, scene, options)

    def get_dummy_mm_inputs(self, mm_counts: Any, **_: Any) -> Any:
        """The largest allowed scene with the options that need the most memory."""
        layout, count = self.info.layout, Settings.of(self.info.ctx.model_config).max_frames
        pixels = torch.zeros(count, 3, layout.side, layout.side, dtype=torch.uint8)
        scene = Scene(pixels, tuple(map(str, range(count))))
        options = Options(retention=0.99, method="visionzip-3d", encoder_retention=0.99)
        return self._one_item([layout.frame_id] * count, scene, options, profiling=True)

    def _one_item(
        self, ids: list[int], scene: Scene, options: Options, profiling: bool = False
    ) -> Any:
        layout = self.info.layout
        frame_id = layout.frame_id
        start, stop = ids.index(frame_id), len(ids) - ids[::-1].index(frame_id)
        run = ids[start:stop]
        kept = kept_count(len(scene.digests) * layout.tokens(scene.height), options.retention)
        # Every row is overwritten, so the order is free. Penalties still see the text's ids.
        placeholder = [frame_id] * kept + [token for token in run if token != frame_id]

        job = Job(digests=scene.digests, options=options, ids=run, profiling=profiling)
        encoded = bytearray(job.model_dump_json().encode())
        fields = {
            # Shared fields that differ make vLLM upload and encode one scene at a time.
            "job": (torch.frombuffer(encoded, dtype=torch.uint8), _shared(keep_on_cpu=True)),
            "pixels": (scene.pixels, _shared(keep_on_cpu=False)),
            "span": (
                torch.tensor(layout.expand(run, scene.height).end),
                MultiModalBatchedField(keep_on_cpu=True),  # survives a prefix hit on the scene
            ),
        }
        item = MultiModalKwargsItem({k: MultiModalFieldElem(*v) for k, v in fields.items()})
        return mm_input(
            prompt_token_ids=ids[:start] + placeholder + ids[stop:],
            mm_kwargs=MultiModalKwargsItems({"image": [item]}),
            mm_hashes={"image": [blake3(encoded).hexdigest()]},
            mm_placeholders={"image": [PlaceholderRange(offset=start, length=len(placeholder))]},
        )

    def _get_mm_fields_config(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("only vLLM's own `apply` calls this")

    _get_prompt_updates = _get_mm_fields_config


def _shared(keep_on_cpu: bool) -> Any:
    return MultiModalSharedField(batch_size=1, keep_on_cpu=keep_on_cpu)
