"""vLLM's chat and responses routes with the `merge3d` field, and /v1/ask on top of them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, File, Request, Response
from pydantic import BaseModel, Field, model_validator

from merge3d.capture.reader import Files
from merge3d.errors import InputError
from merge3d.options import Options
from merge3d_server.adapters import api as vllm
from merge3d_server.api.errors import ERRORS, fail_fast
from merge3d_server.api.fields import check_fields
from merge3d_server.api.forms import CaptureForm
from merge3d_server.api.objects import with_measurements
from merge3d_server.api.services import Services
from merge3d_server.api.uploads import FormRoute
from merge3d_server.metrics import report
from merge3d_server.prompting.builder import ScenePrompt
from merge3d_server.prompting.media import STORED
from merge3d_server.prompting.turns import read_messages
from merge3d_server.store import id_of

router = APIRouter(responses=ERRORS, route_class=FormRoute)
_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}
MAX_MESSAGES = 8192


class _WithOptions(BaseModel):
    merge3d: Options | None = Field(
        default=None, description="Options that are left out take the server's defaults."
    )

    @model_validator(mode="before")
    @classmethod
    def _count_messages(cls, data: Any) -> Any:
        """Checking each one against OpenAI's many kinds is slow, and stops all other requests."""
        for name in ("messages", "input") if isinstance(data, dict) else ():
            if isinstance(data.get(name), list) and len(data[name]) > MAX_MESSAGES:
                raise InputError(f"{name} is too long: the limit is {MAX_MESSAGES:,} messages")
        return data


class ChatRequest(vllm.ChatCompletionRequest, _WithOptions):
    pass


class SceneResponsesRequest(vllm.ResponsesRequest, _WithOptions):
    store: bool | None = False


class TokenizeRequest(vllm.TokenizeChatRequest, _WithOptions):
    pass


for _model in (ChatRequest, SceneResponsesRequest, TokenizeRequest, vllm.DetokenizeRequest):
    fail_fast(_model)


class AskForm(Options, CaptureForm):
    question: str = Field(min_length=1)
    stream: bool = False
    max_tokens: int | None = Field(default=None, gt=0)
    temperature: float | None = Field(default=None, ge=0, le=2)


@router.post("/v1/chat/completions", responses=_STREAM)
async def chat_completions(request: ChatRequest, raw_request: Request) -> Response:
    """OpenAI's chat completions. All `image_url` and `video_url` parts form one scene."""
    return await _answer(vllm.create_chat_completion, request, raw_request)


@router.post("/v1/responses", responses=_STREAM)
async def responses(request: SceneResponsesRequest, raw_request: Request) -> Response:
    """OpenAI's responses. All `input_image` parts form one scene."""
    return await _answer(vllm.create_responses, request, raw_request)


@router.post("/v1/ask", responses=_STREAM)
async def ask(form: Annotated[AskForm, File()], raw_request: Request) -> Response:
    """Upload frames with a question, and get a chat completion or its stream."""
    request = ChatRequest(
        messages=[{"role": "user", "content": form.question}],
        stream=form.stream,
        stream_options={"include_usage": True} if form.stream else None,
        max_completion_tokens=form.max_tokens,
        temperature=form.temperature,
        merge3d=Options.parse(form.only(await raw_request.form())),
    )
    app: Services = raw_request.app.state.services
    upload = await app.media.run(partial(form.files, app.settings))
    return await _answer(vllm.create_chat_completion, request, raw_request, upload)


@router.post("/tokenize")
async def tokenize(
    request: TokenizeRequest | vllm.TokenizeCompletionRequest, raw_request: Request
) -> Response:
    """The merged prompt's tokens, with no encoder run."""
    if isinstance(request, TokenizeRequest):
        return await _answer(vllm.tokenize, request, raw_request, encode=False)
    return await vllm.tokenize(request, raw_request) or Response(status_code=499)


async def _answer(
    route: Callable[..., Awaitable[Response | None]],
    request: Any,
    raw_request: Request,
    upload: Files = (),
    encode: bool = True,
) -> Response:
    """Run one of vLLM's routes on our prompt. An upload's frames come before the first turn."""
    app: Services = raw_request.app.state.services
    if encode:
        check_fields(request)
    options = _options(request, raw_request)
    payloads = getattr(raw_request.state, "payloads", None)
    cold = "x-merge3d-cold" in raw_request.headers  # for timing
    built = None

    async def write(messages: list[Any], engine: vllm.EngineRequest) -> None:
        nonlocal built
        turns, urls = await asyncio.to_thread(read_messages, messages)
        if upload:
            turns[0].parts.insert(0, None)
        media = upload or urls
        built = await app.prompts.build(turns, media, options, engine, payloads, encode, cold)
        for url, _ in urls:
            if url.startswith(STORED):
                app.preparer.notice(id_of(url.removeprefix(STORED)))

    with app.hook.using(request, write):
        response = await route(request, raw_request)
    if response is None:  # the client hung up
        return Response(status_code=499)
    if response.status_code == 200 and built and encode:
        if built.measurements:
            response = with_measurements(response, built.measurements)
        response.headers.update(_headers(built))
        report("visual_tokens_before", built.tokens)
        report("visual_tokens_after", built.kept_tokens)
    return response


def _headers(built: ScenePrompt) -> dict[str, str]:
    shown, indices = built.shown, built.shown.indices
    headers = {
        "X-Visual-Tokens-Before": str(built.tokens),
        "X-Visual-Tokens-After": str(built.kept_tokens),
        "X-Frames": str(len(indices)),
        "X-Frames-Sent": str(shown.sent),
    }
    if indices != list(range(shown.sent)):
        headers["X-Keyframes"] = ",".join(map(str, indices))
    if further := sum(shown.by_turn):
        headers["X-Focus-Frames"] = str(further)
    times = ["" if time is None else f"{time:.3f}" for time in shown.times]
    if any(times):
        headers["X-Frame-Times"] = ",".join(times)
    return headers


def _options(request: Any, raw_request: Request) -> Options:
    """From the body, the model's name and the defaults. No option may be lost or contradicted."""
    for name in [*(request.model_extra or ()), *(request.chat_template_kwargs or ())]:
        if name in Options.model_fields or name.lower().replace("_", "") == "merge3d":
            raise InputError(
                f'{name} is misplaced: send options as "merge3d": {{"retention": ...}}'
            )
    options = request.merge3d.given() if request.merge3d else {}
    served = raw_request.app.state.openai_serving_models.is_base_model
    name, _, suffix = (request.model or "").rpartition("@")
    if name and served(name) and not served(request.model):
        request.model = name
        named = dict(zip(("retention", "method"), suffix.split(":", 1), strict=False))
        for option, value in Options.parse(named).given().items():
            if options.setdefault(option, value) != value:
                raise InputError(f"{option} is given twice, as {options[option]} and {value}")
    return raw_request.app.state.services.options(options)
