"""A merged scene as one of vLLM's multimodal items: K rows, and their true positions.

vLLM caches each item alone, and a scene's tokens depend on all its frames. The item runs from the
first frame's place to the last one's, with the text between them, even where those frames keep no
token: positions there have moved, and only blocks that overlap an item carry its hash.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from blake3 import blake3
from torch import Tensor
from vllm.inputs import mm_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo
from vllm.v1.request import Request

from merge3d.backbones.backbone import depths
from merge3d.prompt import Prompt


def engine_input(whole: Prompt, kept: Tensor, rows: Tensor, key: str) -> dict[str, Any]:
    """The prompt with `rows` at its `kept` visual tokens. `key` names the rows."""
    start, last = whole.visual.nonzero()[[0, -1], 0].tolist()
    prompt, after = whole.keep(kept), len(whole.ids) - last - 1
    inside = slice(start, len(prompt.ids) - after)
    # They count from the item's start, which truncation may move. The last is the next token's.
    following = torch.full((3, 1), prompt.end - after)
    positions = torch.cat([prompt.positions[:, inside], following], dim=1) - start
    item = MultiModalKwargsItem(
        scene_rows=MultiModalFieldElem(rows, MultiModalBatchedField()),
        # Only what is kept on the CPU survives a prefix hit on the whole item.
        scene_positions=MultiModalFieldElem(positions, MultiModalBatchedField(keep_on_cpu=True)),
    )
    place = PlaceholderRange(start, inside.stop - start, is_embed=prompt.visual[inside])
    return mm_input(
        prompt_token_ids=prompt.ids.tolist(),
        mm_kwargs=MultiModalKwargsItems({"image": [item]}),
        mm_hashes={"image": [blake3(key.encode() + positions.numpy().tobytes()).hexdigest()]},
        mm_placeholders={"image": [place]},
    )


def prompt_positions(length: int, items: list[Any]) -> tuple[Tensor, int]:
    """A prompt's positions [3, length], and how far ahead of its index a generated token's is."""
    positions, shift = torch.arange(length).repeat(3, 1), 0
    for item in items:  # one at most
        start, own = item.mm_position.offset, item.data["scene_positions"].data
        stop, shift = start + item.mm_position.length, int(own[0, -1]) - item.mm_position.length
        positions[:, start:stop] = start + own[:, :-1]
        positions[:, stop:] += shift
    return positions, shift


@cache
def share_rows() -> None:
    """Have the engine hold one copy of a scene, for all the choices and requests that bring it."""
    build, held = Request.from_engine_core_request, WeakValueDictionary[str, Any]()

    def sharing(request: Any, *args: Any, **keywords: Any) -> Any:
        for item in request.mm_features or ():
            if item.data and "scene_rows" in item.data:
                item.data = held.setdefault(item.identifier, item.data)
        return build(request, *args, **keywords)

    Request.from_engine_core_request = sharing


class SceneInfo(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": 1}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        return {"image": seq_len}


class SceneProcessor(BaseMultiModalProcessor):
    """vLLM asks this only for the largest item, to measure its memory."""

    def get_dummy_mm_inputs(self, mm_counts: Any, **_: Any) -> Any:
        model = self.info.ctx.model_config
        kept = torch.arange(model.max_model_len)
        width = model.get_hidden_size() * (1 + depths(model.hf_config))
        rows = torch.zeros(len(kept), width, dtype=model.dtype)
        return engine_input(Prompt.expand(kept[:1], 0, [kept.expand(3, -1)]), kept, rows, "largest")

    def _get_mm_fields_config(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("frames must be sent as parts of chat messages")

    _get_prompt_updates = _get_mm_fields_config
