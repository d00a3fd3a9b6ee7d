"""All that the API process uses of vLLM."""

import math
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import torch
from vllm import __version__ as vllm_version
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.api_router import create_responses
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.entrypoints.serve.tokenize.api_router import tokenize
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)
from vllm.entrypoints.serve.utils.api_utils import cli_env_setup, get_max_tokens, with_cancellation
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.renderers.chat_utils import load_chat_template, parse_chat_messages
from vllm.renderers.hf import (
    HfRenderer,
    _consolidate_system_messages,
    _convert_developer_to_system,
    _detect_developer_role_support,
    safe_apply_chat_template,
)
from vllm.renderers.inputs.preprocess import parse_dec_only_prompt
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.async_utils import make_async
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count

from merge3d.errors import InputError
from merge3d.prompt import Prompt, Segment
from merge3d_server.adapters.engine import engine_input


def api_keys(args: Namespace) -> list[str]:
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


def engine_ranks(args: Namespace) -> int:
    kinds = "tensor", "pipeline", "data", "prefill_context"
    return math.prod(getattr(args, f"{kind}_parallel_size") for kind in kinds)


def chosen_gpus(args: Namespace) -> list[int] | None:
    """The physical ids that --device-ids names."""
    return EngineArgs._resolve_device_ids(args)


def engine_gpus(chosen: list[int] | None, count: int) -> list[torch.device]:
    """Those whose physical ids were `chosen`, or the first ones, as this process numbers them."""
    if current_platform.is_cpu():
        return []
    physical = current_platform.visible_device_id_to_physical_device_id
    visible = [physical(index) for index in range(current_platform.device_count())]
    chosen = chosen or visible[:count]
    return [torch.device("cuda", visible.index(gpu)) for gpu in chosen]


class EngineRequest:
    """One request on its way to the engine: its chat template, and vLLM's checks."""

    def __init__(self, state: Any, request: Any, preprocess: Callable[..., Any]) -> None:
        self._engine, self._chat = state.engine_client, state.openai_serving_chat
        self._model, self._arrival = self._engine.model_config, time.time()
        self._request, self._preprocess = request, preprocess
        self.turns: list[Any] = []
        self.input: dict[str, Any] = {}

    async def tokenize(self, messages: list[Any]) -> list[int]:
        self.turns, (self._text,) = await self._preprocess(messages)
        self.input = self._text
        return self._text["prompt_token_ids"]

    async def has_room(self, messages: list[Any], tokens: int) -> bool:
        """Whether these messages could take so many more tokens. Raises what `check` would."""
        length = len(await self.tokenize(messages)) + tokens
        await self.check(shift=0)
        return length + (self._asked_tokens()[1] or 1) <= self._model.max_model_len

    def fill(self, prompt: Prompt, segments: list[Segment]) -> None:
        """This prompt takes the place of the tokenized one."""
        self.input = self._input_of(prompt.ids.tolist(), segments)
        truncation = self._request.build_tok_params(self._model)
        self._engine.renderer._truncate_expanded_prompt(self.input, truncation)

    async def read_prefix(self, ids: list[int], segments: list[Segment]) -> None:
        """Have the engine read the start of the prompt as a prompt of its own."""
        once, name = SamplingParams(max_tokens=1, detokenize=False), f"prefix-{uuid4().hex}"
        async for _ in self._engine.generate(self._input_of(ids, segments), once, name):
            pass

    def _input_of(self, ids: list[int], segments: list[Segment]) -> dict[str, Any]:
        typed = [replace(each, rows=each.rows.to(self._model.dtype)) for each in segments]
        return self._text | engine_input(ids, typed) | {"arrival_time": self._arrival}

    def limit_to(self, answers: list[str]) -> None:
        """The model may give only one of these, unless the client has shaped the answer itself."""
        request = self._request
        shaping = "tools", "use_beam_search", "min_tokens", "ignore_eos", "continue_final_message"
        if isinstance(request, TokenizeChatRequest) or any(getattr(request, n, 0) for n in shaping):
            return
        if request.extract_structured_outputs() is None and not getattr(request, "text", None):
            request.structured_outputs = StructuredOutputsParams(choice=answers)

    async def check(self, shift: int) -> None:
        """vLLM's own checks, ahead of their time. An answer's positions are `shift` further on."""
        request, length = self._request, len(self.input["prompt_token_ids"])
        limit = self._model.hf_text_config.max_position_embeddings
        if (room := limit - length - shift) < 1:
            raise InputError(
                f"the prompt is too long: it spans {length + shift} positions and the model has "
                f"{limit}. Merging does not shorten that span: send fewer frames or less text"
            )
        field, asked = self._asked_tokens()
        defaults, cap = self._chat.default_sampling_params, self._chat.override_max_tokens
        self._engine.input_processor._validate_prompt_len(length, "decoder")
        tokens = get_max_tokens(self._model.max_model_len, asked, length, defaults, cap)
        if tokens > room:
            tokens = room
            setattr(request, field, room)
        if getattr(request, "use_beam_search", False):
            width = request.to_beam_search_params(tokens, defaults).beam_width
            if width > (widest := self._model.max_logprobs // 2) >= 0:
                raise InputError(f"with use_beam_search, n can be {widest} at most")
        else:
            sampling = request.to_sampling_params(tokens, defaults)
            tasks = await self._engine.get_supported_tasks()
            self._engine.input_processor.process_inputs("check", self.input, sampling, tasks)

    def _asked_tokens(self) -> tuple[str, int | None]:
        """The field that limits the answer's length, and its value."""
        request = self._request
        if isinstance(request, ResponsesRequest):
            return "max_output_tokens", request.max_output_tokens
        asked = request.max_completion_tokens
        return "max_completion_tokens", request.max_tokens if asked is None else asked


Writer = Callable[[list[Any], EngineRequest], Awaitable[None]]
"""Takes a request's chat messages, and gives the `EngineRequest` their prompt."""


class PromptHook:
    """Stands in for vLLM's `preprocess_chat`, the last step that sees the whole request."""

    def __init__(self, state: Any) -> None:
        self._state, self._writers = state, dict[int, Writer]()
        self._preprocess = state.online_renderer.preprocess_chat
        state.online_renderer.preprocess_chat = self._write

    @contextmanager
    def using(self, request: Any, writer: Writer) -> Iterator[None]:
        """Within this, vLLM's routes get this request's prompt from the writer."""
        self._writers[id(request)] = writer
        try:
            yield
        finally:
            del self._writers[id(request)]

    async def prefill(self, writer: Writer) -> None:
        """Have the engine read a prompt, and so keep it as a prefix."""
        request = ChatCompletionRequest(messages=[{"role": "user", "content": ""}], max_tokens=1)
        with self.using(request, writer):
            await self._state.openai_serving_chat.create_chat_completion(request, None)

    async def _write(self, request: Any, messages: list[Any], **keywords: Any) -> Any:
        own = EngineRequest(self._state, request, partial(self._preprocess, request, **keywords))
        await self._writers[id(request)](messages, own)
        for turn in own.turns:  # `echo` repeats the last one, and expects a string
            if isinstance(turn["content"], list):
                turn["content"] = "".join(part.get("text", "") for part in turn["content"])
        return own.turns, [own.input]
