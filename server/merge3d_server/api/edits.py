"""A scene is its user's: export it, place its frames anew, or remove some."""

import json
import threading
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from merge3d.capture.cameras import parse_cameras
from merge3d.capture.export import export
from merge3d.capture.stored import StoredFrame
from merge3d.errors import ConflictError
from merge3d_server.api import schemas
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.forms import cameras_text
from merge3d_server.api.scenes import IdempotencyKey, SceneId, describe, stored_frames
from merge3d_server.api.services import App
from merge3d_server.api.uploads import FormRoute

router = APIRouter(prefix="/v1/scenes", responses=ERRORS, route_class=FormRoute)
_ZIP = "application/zip"
_CAMERAS = {"type": "object", "examples": [{"camera_to_world": [None]}]}
_BODY = {"required": True, "content": {"application/json": {"schema": _CAMERAS}}}


@router.get(
    "/{scene_id}/export", response_class=StreamingResponse, responses={200: {"content": {_ZIP: {}}}}
)
def export_scene(scene_id: SceneId, app: App) -> StreamingResponse:
    """A zip that stores the same scene again, as the `capture` of any server."""
    pieces = export(app.store.get(scene_id))
    headers = {"Content-Disposition": f'attachment; filename="{scene_id}.zip"'}
    return StreamingResponse(pieces, headers=headers, media_type=_ZIP)


@router.put("/{scene_id}/cameras", openapi_extra={"requestBody": _BODY})
async def set_cameras(scene_id: SceneId, request: Request, app: App) -> schemas.SceneWithKeyframes:
    """New cameras for all frames, as after a loop closure. Keys that are left out stay."""
    form = await request.form()
    text = cameras_text(form["cameras"]) if "cameras" in form else None
    if text is None:
        text = b"{}" if "multipart/" in request.headers["content-type"] else await request.body()

    def work(cancelled: threading.Event) -> None:
        archive = app.store.get(scene_id)
        with archive.transaction():
            header, frames = archive.header(), list(archive.unchecked_frames().values())
        names, earlier = [frame.source for frame in frames], [frame.camera for frame in frames]
        cameras = parse_cameras(_unwrapped(text), names, earlier if any(earlier) else ())
        placed = app.reader.with_cameras(frames, cameras, cancelled)

        def unless_grown() -> list[StoredFrame]:
            if archive.header() != header:
                raise ConflictError("the scene has grown meanwhile: send cameras for all frames")
            return placed

        app.store.edit(archive, unless_grown)

    await app.media.run(work)
    return await _edited(app, scene_id)


@router.delete("/{scene_id}/frames")
async def remove_frames(
    scene_id: SceneId,
    index: Annotated[list[int], Query(description="Once for each frame.")],
    app: App,
    idempotency_key: IdempotencyKey = None,
) -> schemas.SceneWithKeyframes:
    """Remove frames: all of them, or none. The later ones move up."""

    def work(cancelled: threading.Event) -> None:
        archive = app.store.get(scene_id)

        def others() -> list[StoredFrame]:
            removed = stored_frames(archive, index)
            return [frame for i, frame in archive.unchecked_frames().items() if i not in removed]

        app.store.edit(archive, others, idempotency_key, repr(sorted(set(index))))

    await app.media.run(work)
    return await _edited(app, scene_id)


async def _edited(app: App, scene_id: str) -> schemas.SceneWithKeyframes:
    app.preparer.stop(scene_id)
    app.preparer.start(scene_id)
    return await app.media.run(lambda cancelled: describe(app, scene_id, app.options({})))


def _unwrapped(text: str | bytes) -> Any:
    """The JSON may be the cameras, or an object that has them under "cameras"."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"cameras": cameras, **others} if not others:
                return cameras
    return text
