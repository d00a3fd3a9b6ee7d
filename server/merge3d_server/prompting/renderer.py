"""vLLM's renderer with the media taken out of its hands, and the encoders started beside it."""

import json
from typing import Any

from merge3d.errors import InputError
from merge3d_server.adapters.api import (
    HfRenderer,
    _consolidate_system_messages,
    _convert_developer_to_system,
    _detect_developer_role_support,
    make_async,
    parse_chat_messages,
    parse_dec_only_prompt,
    safe_apply_chat_template,
)
from merge3d_server.machine.encoders import start_encoders
from merge3d_server.metrics import report
from merge3d_server.prompting.tools import as_parts, spell_out
from merge3d_server.prompting.turns import FRAME_PART, VIDEO_PART, check_text

SLICE = 2**15  # characters. The tokenizer takes 200 times their size
_IMAGE, _VIDEO = {"type": "image"}, {"type": "video"}


class SceneRenderer(HfRenderer):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        added = self.tokenizer.added_tokens_decoder.values()
        self.control_tokens = [token.content for token in added if token.special]
        # vLLM makes its renderer when the configuration is final and the engine is yet to start.
        self.encoders = start_encoders(config, report)
        self._resources.callback(self.encoders.close)

    def render_messages(self, messages: list[Any], params: Any) -> Any:
        """As stock vLLM does, but each `FRAME_PART` becomes an image that has no pixels."""
        if params.mm_processor_kwargs or params.media_io_kwargs:
            raise InputError("mm_processor_kwargs and media_io_kwargs have no effect: use merge3d")
        turns, _, _ = parse_chat_messages(messages, self.model_config, "openai")
        video = _VIDEO if "video" in params.chat_template else _IMAGE  # either marks its place
        for turn in turns:
            if isinstance(turn["content"], list):
                parts = [_IMAGE if part == FRAME_PART else part for part in turn["content"]]
                turn["content"] = [video if part == VIDEO_PART else part for part in parts]
        # Templates print these too, and a call's arguments have only now been unescaped.
        printed = [params.chat_template_kwargs, [turn.get("tool_calls") for turn in turns]]
        check_text(json.dumps(printed, ensure_ascii=False, default=str), self.control_tokens)
        has_developer = any(turn["role"] == "developer" for turn in turns)
        if has_developer and not _detect_developer_role_support(params.chat_template):
            turns = _without_developer(turns)
        if "tools" not in params.chat_template:
            turns = spell_out(turns, params.chat_template_kwargs.get("tools"))
        keywords = params.get_apply_chat_template_kwargs()
        text = safe_apply_chat_template(self.model_config, self.tokenizer, turns, **keywords)
        return turns, parse_dec_only_prompt(text)

    def _tokenize_prompt(self, prompt: Any, params: Any) -> Any:
        """A long text is counted in slices first, as far as the context could hold it."""
        text, limit = prompt["prompt"], self.model_config.max_model_len
        keeps_end = (params.truncation_side or self.tokenizer.truncation_side) == "left"
        count = 0
        for seen in range(SLICE, len(text), SLICE):
            piece = text[-seen:][:SLICE] if keeps_end else text[seen - SLICE : seen]
            count += len(self.tokenizer.encode(piece)) - 16  # a cut may add a few
            if count > limit and params.truncate_prompt_tokens is None:
                raise InputError(f"the text is too long: the context holds {limit:,} tokens")
            if count > limit:
                prompt = prompt | {"prompt": text[-seen:] if keeps_end else text[:seen]}
                break
        return super()._tokenize_prompt(prompt, params)

    async def render_messages_async(self, messages: list[Any], params: Any) -> Any:
        render = make_async(self.render_messages, executor=self._executor)
        return await self._render_with_timeout(render(messages, params))


def _without_developer(turns: list[Any]) -> list[Any]:
    """vLLM's way, which is one system turn at the start, wherever that loses nothing."""
    turns = _convert_developer_to_system(turns)
    systems = [turn["content"] for turn in turns if turn["role"] == "system"]
    if any(medium in content for content in systems for medium in (_IMAGE, _VIDEO)):
        return turns
    first, *others = _consolidate_system_messages(turns)
    return [first | {"content": as_parts(first["content"])}, *others]  # SmolVLM2 prints no string
