"""A request to the engine's prompt: frames are read, every check is made, and then encoders run."""

import asyncio
import secrets
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens

from merge3d.errors import InputError
from merge3d.layers.groups import kept_count
from merge3d_server.api.messages import Conversation
from merge3d_server.api.tools import as_parts
from merge3d_server.encoding.pool import merge_key
from merge3d_server.engine.item import engine_input


class Prompts:
    """Stands in for vLLM's `preprocess_chat`, the last step that sees the whole request."""

    def __init__(self, state: Any) -> None:
        self._preprocess = state.online_renderer.preprocess_chat
        self._engine, self._intake = state.engine_client, state.intake
        self._renderer, self._chat = self._engine.renderer, state.openai_serving_chat
        self._model = self._engine.model_config

    async def __call__(self, request: Any, messages: list[Any], **keywords: Any) -> Any:
        options, renderer, arrival = request.merge3d, self._renderer, time.time()
        conversation = await asyncio.to_thread(Conversation, messages, renderer.control_tokens)
        parts = await self._intake.read(conversation.media, options.keyframes)
        turns = conversation.with_frames([len(part.frames) for part in parts], options.frame_labels)
        turns, (text,) = await self._preprocess(request, turns, **keywords)
        # `echo` repeats the last turn, and expects a string.
        for turn in turns:
            turn["content"] = "".join(part.get("text", "") for part in as_parts(turn["content"]))
        if not parts:
            return turns, [text]

        layout, ids = self._intake.layout, text["prompt_token_ids"]
        scene = layout.scene([f for part in parts for f in part.frames.values()], options.fit)
        if request._cold:
            salt = secrets.token_hex(8)
            scene = replace(scene, digests=tuple(digest + salt for digest in scene.digests))
        if (markers := ids.count(layout.frame_id)) != len(scene.views):
            raise InputError(
                f"the prompt holds {markers} of the {len(scene.views)} frames: truncation cut some "
                "off, or the model's chat template shows none in a message of their role"
            )
        whole, key = layout.expand(ids, scene.grids, renderer.tokenizer), merge_key(scene, options)

        def prompt(kept: Tensor, rows: Tensor) -> dict[str, Any]:
            built = text | engine_input(whole, kept, rows.to(self._model.dtype), key)
            built["arrival_time"] = arrival
            renderer._truncate_expanded_prompt(built, request.build_tok_params(self._model))
            return built

        # K is known, so any K tokens give a prompt of the right length to check.
        count = kept_count(scene.tokens, options.retention)
        draft = prompt(torch.arange(count), torch.empty(0))
        request._visual_tokens = {"before": scene.tokens, "after": count}
        request._shown = parts
        if isinstance(request, TokenizeChatRequest):
            return turns, [draft]
        await self._check(request, draft, shift=whole.end - len(whole.ids) + scene.tokens - count)
        merged = await renderer.encoders.merge(scene, options)
        return turns, [prompt(merged.plan.kept, merged.tokens)]

    async def _check(self, request: Any, draft: dict[str, Any], shift: int) -> None:
        """vLLM's own checks, ahead of their time. An answer's positions are `shift` further on."""
        length = len(draft["prompt_token_ids"])
        limit = self._model.hf_text_config.max_position_embeddings
        if (room := limit - length - shift) < 1:
            raise InputError(
                f"the prompt is too long: it spans {length + shift} positions and the model has "
                f"{limit}. Merging does not shorten that span: send fewer frames or less text"
            )
        if isinstance(request, ResponsesRequest):
            field, asked = "max_output_tokens", request.max_output_tokens
        else:
            field, asked = "max_completion_tokens", request.max_completion_tokens
            asked = request.max_tokens if asked is None else asked
        defaults, cap = self._chat.default_sampling_params, self._chat.override_max_tokens
        self._engine.input_processor._validate_prompt_len(length, "decoder")
        tokens = get_max_tokens(self._model.max_model_len, asked, length, defaults, cap)
        if tokens > room:
            setattr(request, field, tokens := room)
        if getattr(request, "use_beam_search", False):
            width = request.to_beam_search_params(tokens, defaults).beam_width
            if width > (widest := self._model.max_logprobs // 2) >= 0:
                raise InputError(f"with use_beam_search, n can be {widest} at most")
        else:
            sampling = request.to_sampling_params(tokens, defaults)
            tasks = await self._engine.get_supported_tasks()
            self._engine.input_processor.process_inputs("check", draft, sampling, tasks)
