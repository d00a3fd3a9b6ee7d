"""vLLM's chat and responses routes with the `merge3d` field, and /v1/ask on top of them."""

from collections.abc import Awaitable, Callable
from itertools import accumulate
from typing import Annotated, Any

from fastapi import APIRouter, File, Request, Response
from pydantic import BaseModel, Field, model_validator
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.api_router import create_responses
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize import api_router as tokenization
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from merge3d.errors import InputError
from merge3d.options import Options
from merge3d_server.api.errors import ERRORS, fail_fast
from merge3d_server.api.fields import check_fields
from merge3d_server.api.forms import CaptureForm, FormRoute
from merge3d_server.api.intake import Shown
from merge3d_server.api.metrics import report

router = APIRouter(responses=ERRORS, route_class=FormRoute)
_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}
MAX_MESSAGES = 8192


class _WithOptions(BaseModel):
    merge3d: Options | None = Field(
        default=None, description="Options that are left out take the server's defaults."
    )
    _visual_tokens: dict[str, int] = {}  # before and after merging, once the frames are read
    _shown: list[Shown] = []
    _cold: bool = False

    @model_validator(mode="before")
    @classmethod
    def _count_messages(cls, data: Any) -> Any:
        """Checking each one against OpenAI's many kinds is slow, and stops all other requests."""
        for name in ("messages", "input") if isinstance(data, dict) else ():
            if isinstance(data.get(name), list) and len(data[name]) > MAX_MESSAGES:
                raise InputError(f"{name} is too long: the limit is {MAX_MESSAGES:,} messages")
        return data


class ChatRequest(ChatCompletionRequest, _WithOptions):
    pass


class SceneResponsesRequest(ResponsesRequest, _WithOptions):
    store: bool | None = False


class TokenizeRequest(TokenizeChatRequest, _WithOptions):
    pass


for _model in (ChatRequest, SceneResponsesRequest, TokenizeRequest, DetokenizeRequest):
    fail_fast(_model)


class AskForm(Options, CaptureForm):
    question: str = Field(min_length=1)
    stream: bool = False
    max_tokens: int | None = Field(default=None, gt=0)
    temperature: float | None = Field(default=None, ge=0, le=2)


@router.post("/v1/chat/completions", responses=_STREAM)
async def chat_completions(request: ChatRequest, raw_request: Request) -> Response:
    """OpenAI's chat completions. All `image_url` and `video_url` parts form one scene."""
    return await _answer(create_chat_completion, request, raw_request)


@router.post("/v1/responses", responses=_STREAM)
async def responses(request: SceneResponsesRequest, raw_request: Request) -> Response:
    """OpenAI's responses. All `input_image` parts form one scene."""
    return await _answer(create_responses, request, raw_request)


@router.post("/v1/ask", responses=_STREAM)
async def ask(form: Annotated[AskForm, File()], raw_request: Request) -> Response:
    """Upload frames with a question, and get a chat completion or its stream."""
    request = ChatRequest(
        messages=[],
        stream=form.stream,
        stream_options={"include_usage": True} if form.stream else None,
        max_completion_tokens=form.max_tokens,
        temperature=form.temperature,
        merge3d=Options.parse(form.only(await raw_request.form())),
    )
    frames = {"type": "image_url", "image_url": form}
    request.messages = [{"role": "user", "content": [frames, form.question]}]
    return await _answer(create_chat_completion, request, raw_request)


@router.post("/tokenize")
async def tokenize(
    request: TokenizeRequest | TokenizeCompletionRequest, raw_request: Request
) -> Response:
    """The merged prompt's tokens, with no encoder run."""
    if isinstance(request, TokenizeRequest):
        _gather_options(request, raw_request)
    return await tokenization.tokenize(request, raw_request) or Response(status_code=499)


async def _answer(
    route: Callable[..., Awaitable[Response | None]], request: Any, raw_request: Request
) -> Response:
    check_fields(request)
    request._cold = "x-merge3d-cold" in raw_request.headers  # for timing: no encoding is reused
    _gather_options(request, raw_request)
    response = await route(request, raw_request)
    if response is None:  # the client hung up
        return Response(status_code=499)
    if response.status_code == 200 and request._shown:
        response.headers.update(_frame_headers(request._shown))
        for moment, count in request._visual_tokens.items():
            response.headers[f"X-Visual-Tokens-{moment}"] = str(count)
            report(f"visual_tokens_{moment}", count)
    return response


def _frame_headers(media: list[Shown]) -> dict[str, str]:
    starts = [0, *accumulate(medium.sent for medium in media)]
    shown = {at + i: f for at, m in zip(starts, media, strict=False) for i, f in m.frames.items()}
    headers = {"X-Frames": str(len(shown)), "X-Frames-Sent": str(starts[-1])}
    if len(shown) < starts[-1]:
        headers["X-Keyframes"] = ",".join(map(str, shown))
    times = ["" if frame.time is None else f"{frame.time:.3f}" for frame in shown.values()]
    return headers | ({"X-Frame-Times": ",".join(times)} if any(times) else {})


def _gather_options(request: Any, raw_request: Request) -> None:
    """Complete `request.merge3d`. No option may be lost or contradicted."""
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
    request.merge3d = raw_request.app.state.intake.options(options)
