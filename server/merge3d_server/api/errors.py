"""Errors in OpenAI's format."""

from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from merge3d.errors import (
    BusyError,
    ConflictError,
    DamagedSceneError,
    InputError,
    KeyReusedError,
    NotFoundError,
    UnknownSceneError,
)

STATUSES: dict[type[Exception], int] = {
    NotFoundError: 422,
    InputError: 400,
    UnknownSceneError: 404,
    ConflictError: 409,
    KeyReusedError: 422,
    BusyError: 503,
    DamagedSceneError: 507,
    OSError: 507,
}
_HINTS = {
    408: {"Connection": "close"},
    409: {"X-Should-Retry": "false"},  # OpenAI's SDKs would
    503: {"Retry-After": "1"},
    507: {"X-Should-Retry": "false"},
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: int


class Error(BaseModel):
    error: ErrorDetail


def error_response(status: int, message: str) -> JSONResponse:
    kind = HTTPStatus(status).phrase.replace(" ", "") + "Error"
    message = message.encode(errors="replace").decode()
    body = Error(error=ErrorDetail(message=message, type=kind, code=status))
    return JSONResponse(body.model_dump(), status, _HINTS.get(status))


def explain(error: BaseException) -> JSONResponse:
    """The response for an `HTTPException`, or for one of the errors in `STATUSES`."""
    if isinstance(error, HTTPException):
        if not isinstance(error.__cause__, OSError):  # FastAPI blames the body for a full disk
            return error_response(error.status_code, error.detail)
        error = error.__cause__
    if isinstance(error, OSError):
        cause = error.strerror or error
        return error_response(507, f"the server cannot use its disk; nothing was changed: {cause}")
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return error_response(status, str(error))


def fail_fast(model: type[BaseModel]) -> None:
    """Stop at a list's first fault. Pydantic's report on 8,000 bad messages takes 15 GB."""
    pending: list[Any] = [model.__pydantic_core_schema__]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and node.get("type") in ("list", "dict"):
            node["fail_fast"] = True
        if isinstance(node, dict | list | tuple):
            pending += node.values() if isinstance(node, dict) else node
    model.__pydantic_validator__ = SchemaValidator(model.__pydantic_core_schema__)


ERRORS: dict[Any, dict[str, Any]] = {
    status: {"model": Error, "description": description}
    for status, description in {
        400: "Bad options, frames or text. The message names the cause.",
        401: "Missing or wrong API key.",
        403: "The request comes from a page of another origin, or names another host.",
        404: "Unknown model or scene.",
        408: "The upload stalled.",
        409: "A scene has that name, or that frame with another camera, or has grown meanwhile.",
        413: "The body is over the limit.",
        503: "Too much waiting work, a locked scene, or an encoder's fault. See Retry-After.",
        507: "The disk or the quota is full, or a scene's file is damaged.",
        "4XX": "Any other fault in the request, such as a thing that was not found.",
    }.items()
}
