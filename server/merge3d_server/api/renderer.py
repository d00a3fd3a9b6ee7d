"""Chat messages to a prompt, with the media taken out of vLLM's hands."""

from contextvars import ContextVar
from typing import Any

from vllm.renderers.hf import HfRenderer, safe_apply_chat_template
from vllm.renderers.inputs.preprocess import parse_dec_only_prompt
from vllm.utils.async_utils import make_async

from merge3d.options import Options
from merge3d.scene import Frame, common_height
from merge3d.terms import InputError, kept_count
from merge3d_server.api.intake import Intake
from merge3d_server.api.messages import Conversation
from merge3d_server.api.urls import Urls
from merge3d_server.settings import Settings

token_counts: ContextVar[dict[str, int]] = ContextVar("token_counts")
"""A route may set this to a dict, which then receives its request's `before` and `after`."""


class SceneRenderer(HfRenderer):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        model = config.model_config
        self.settings = Settings.of(model)
        self.layout = self.get_mm_processor().info.layout
        urls = Urls(model.allowed_media_domains or [], model.allowed_local_media_path)
        self.intake = Intake(self.layout, self.settings, urls)
        added = self.tokenizer.added_tokens_decoder.values()
        self._control_tokens = [token.content for token in added if token.special]

    def options(self, given: Any) -> Options:
        options = self.settings.options(given)
        self.layout.check(options.fit)
        return options

    def render_messages(self, messages: list[Any], params: Any) -> Any:
        conversation, options = self._check(messages, params)
        frames = self.intake.read_now(conversation.media)
        return self._render(conversation, frames, options, params)

    async def render_messages_async(self, messages: list[Any], params: Any) -> Any:
        conversation, options = self._check(messages, params)
        frames = await self.intake.read(conversation.media)
        render = make_async(self._render, executor=self._executor)
        rendered = await self._render_with_timeout(render(conversation, frames, options, params))
        if scene := rendered[1].get("multi_modal_data", {}).get("image"):
            before = len(scene) * self.layout.tokens(common_height(scene))
            token_counts.get({}).update(before=before, after=kept_count(before, options.retention))
        return rendered

    def _check(self, messages: list[Any], params: Any) -> tuple[Conversation, Options]:
        if params.mm_processor_kwargs or params.media_io_kwargs:
            raise InputError("mm_processor_kwargs and media_io_kwargs have no effect: use merge3d")
        options = self.options(params.chat_template_kwargs.get("merge3d", {}))
        extras = params.chat_template_kwargs  # tools and documents are printed by templates too
        return Conversation(messages, extras, self._control_tokens), options

    def _render(
        self, conversation: Conversation, frames: list[list[Frame]], options: Options, params: Any
    ) -> Any:
        turns = conversation.with_frames(list(map(len, frames)), options.frame_labels)
        text = safe_apply_chat_template(
            self.model_config,
            self.get_tokenizer(),
            turns,
            **params.get_apply_chat_template_kwargs(),
        )
        prompt = parse_dec_only_prompt(text)
        if frames:
            prompt["multi_modal_data"] = {"image": [frame for part in frames for frame in part]}
            prompt["mm_processor_kwargs"] = options.model_dump()
        return turns, prompt
