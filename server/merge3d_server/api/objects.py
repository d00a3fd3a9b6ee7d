"""The things in a stored scene, and the distances between them."""

import json
import threading
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from merge3d.errors import InputError
from merge3d.index.objects.finder import Finder
from merge3d.index.objects.measuring import Measurement
from merge3d_server.adapters.api import with_cancellation
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.scenes import SceneId
from merge3d_server.api.services import App

router = APIRouter(prefix="/v1/scenes", responses=ERRORS)
_END = "A text, or an object's id."


class FoundObject(BaseModel):
    id: str
    label: str
    score: float = Field(description="From 0 to 1. It ranks the objects of one query.")
    frame: int = Field(description="The index of its best view.")
    bbox_2d: list[float] = Field(description="In that frame's pixels.")
    time: float | None
    seen: list[int] = Field(description="The frames in which it was found.")
    point: list[float] | None = Field(description="Its centre, in world metres.")
    size: list[float] | None = Field(description="Length, width, and height along gravity.")
    bbox_3d: list[float] | None


class FoundObjects(BaseModel):
    object: Literal["list"] = "list"
    data: list[FoundObject]


class Gap(BaseModel):
    metres: float = Field(description="Between the nearest surfaces.")
    start: FoundObject = Field(serialization_alias="from")
    to: FoundObject


@router.get("/{scene_id}/objects", response_model=FoundObjects)
@with_cancellation
async def objects(
    scene_id: SceneId,
    raw_request: Request,
    app: App,
    query: Annotated[str | None, Query(description="Leave it out for an inventory.")] = None,
) -> FoundObjects:
    """The objects that a text names, best first. It waits for the scene's index."""

    def work(cancelled: threading.Event) -> list[FoundObject]:
        finder, scene = _finder(app), app.store.get(scene_id)
        things = (
            finder.find(scene, query, cancelled) if query else finder.inventory(scene, cancelled)
        )
        return [FoundObject(**thing.facts()) for thing in things]

    found = await app.media.run(work)
    app.preparer.notice(scene_id)
    return FoundObjects(data=found)


@router.get("/{scene_id}/distance", response_model=Gap)
@with_cancellation
async def distance(
    scene_id: SceneId,
    raw_request: Request,
    app: App,
    start: Annotated[str, Query(alias="from", description=_END)],
    to: Annotated[str, Query(description=_END)],
) -> Gap:
    """Between the nearest surfaces of two objects. A 422 names what was not found."""

    def work(cancelled: threading.Event) -> Gap:
        metres, *ends = _finder(app).distance(app.store.get(scene_id), start, to, cancelled)
        first, second = (FoundObject(**thing.facts()) for thing in ends)
        return Gap(metres=metres, start=first, to=second)

    return await app.media.run(work)


def with_measurements(response: Response, measurements: list[Measurement]) -> Response:
    """A reply gets them as a field. So does a stream's first chunk, and each `response` in it."""
    if not isinstance(response, StreamingResponse):
        body = json.loads(bytes(response.body)) | {"measurements": measurements}
        return JSONResponse(body)

    async def events(stream: Any) -> AsyncIterator[str]:
        is_first = True
        async for event in stream:
            start, is_data, text = event.partition("data: {")
            if is_data and (is_first or '"response":' in text):
                data = json.loads("{" + text)
                data.get("response", data)["measurements"] = measurements
                event, is_first = f"{start}data: {json.dumps(data)}\n\n", False
            yield event

    response.body_iterator = events(response.body_iterator)
    return response


def _finder(app: App) -> Finder:
    if app.finder is None:
        raise InputError("objects need a detector, and this server has --detector-model none")
    return app.finder
