"""Errors in OpenAI's format."""

from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator
from starlette.responses import JSONResponse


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
    return JSONResponse(body.model_dump(), status)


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
        403: "The request comes from a page of another origin.",
        404: "Unknown model or scene.",
        408: "The upload stalled.",
        409: "A scene has that name already.",
        413: "The body is over the limit.",
        503: "Too much waiting work, or an encoder is restarting. See Retry-After.",
        507: "The folder of named scenes is full, or cannot be used.",
        "4XX": "Any other fault in the request.",
    }.items()
}
