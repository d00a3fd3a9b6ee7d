"""A prompt's segments as vLLM's multimodal items: rows that are ready, and their true positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from merge3d.backbones import family_of
from merge3d.prompt import Segment
from merge3d_server.adapters.engine import (
    BaseMultiModalProcessor,
    BaseProcessingInfo,
    engine_input,
)


def prompt_positions(length: int, items: list[Any]) -> tuple[Tensor, int]:
    """A prompt's positions [3, length], and how far ahead of its index a generated token's is."""
    positions, shift = torch.arange(length).repeat(3, 1), 0
    for item in items:
        start = item.mm_position.offset
        stop = start + item.mm_position.length
        own = item.data["scene_positions"].data
        positions[:, start:stop] = start + shift + own[:, :-1]
        gained = int(own[0, -1]) - item.mm_position.length
        positions[:, stop:] += gained
        shift += gained
    return positions, shift


class SceneInfo(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        return {"image": seq_len}


class SceneProcessor(BaseMultiModalProcessor):
    """vLLM asks this only for the largest item, to measure its memory."""

    def get_dummy_mm_inputs(self, mm_counts: Any, **_: Any) -> Any:
        model = self.info.ctx.model_config
        length, width = model.max_model_len, family_of(model.hf_config).row_width(model.hf_config)
        visual = torch.ones(length, dtype=torch.bool)
        positions = torch.arange(length + 1).repeat(3, 1)
        rows = torch.zeros(length, width, dtype=model.dtype)
        return engine_input([0] * length, [Segment(0, visual, positions, rows, "largest")])

    def _get_mm_fields_config(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("frames must be sent as parts of chat messages")

    _get_prompt_updates = _get_mm_fields_config
