"""A stored scene to look at: its frames, and its points in colour."""

import io
import threading
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from merge3d.capture.depth import upright_shares
from merge3d.capture.points import coloured_points
from merge3d.capture.stored import StoredFrame
from merge3d.errors import InputError
from merge3d.media.images import Decoded
from merge3d_server.adapters.api import with_cancellation
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.scenes import SceneId, stored_frames
from merge3d_server.api.services import App

router = APIRouter(prefix="/v1/scenes", responses=ERRORS)
OUTLINE = "#f07800"


class PointCloud(BaseModel):
    points: list[list[float]] = Field(description="In world metres. None without metres.")
    colours: list[list[int]] = Field(description="Red, green and blue, from 0 to 255.")
    spacing: float = Field(description="The metres between neighbours.")


@router.get(
    "/{scene_id}/frames/{index}",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
def frame(
    scene_id: SceneId,
    index: int,
    app: App,
    side: Annotated[int, Query(gt=0, le=4096, description="The longest side wanted.")] = 4096,
    box: Annotated[list[float] | None, Query(description="A `bbox_2d` to outline.")] = None,
) -> Response:
    """That frame, upright and in sRGB."""

    def encode(seen: Decoded) -> bytes:
        seen.image.thumbnail((side, side))
        if box:
            _outline(seen.image, stored, box)
        seen.image.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return file.getvalue()

    if box and not (len(box) == 4 and np.isfinite(box).all()):
        raise InputError("box must come four times, with a finite number each")
    stored = stored_frames(app.store.get(scene_id), [index])[index]
    return Response(app.reader.decode(stored, encode), media_type="image/png")


@router.get("/{scene_id}/points", response_model=PointCloud)
@with_cancellation
async def points(scene_id: SceneId, raw_request: Request, app: App) -> Response:
    """Up to 100,000 points on the scene's surfaces, with their colours."""

    def work(cancelled: threading.Event) -> str:
        found = coloured_points(app.store.get(scene_id), app.reader, cancelled)
        places, colours = found.points.round(3).tolist(), found.colours.tolist()
        return PointCloud(points=places, colours=colours, spacing=found.spacing).model_dump_json()

    return Response(await app.media.run(work), media_type="application/json")


def _outline(image: Image.Image, frame: StoredFrame, box: list[float]) -> None:
    shares = upright_shares(frame.turn, frame.size, np.array(box[::2]), np.array(box[1::2]))
    corners = np.sort(np.stack(shares, axis=1).clip(0, 1), axis=0) * np.subtract(image.size, 1)
    width = max(2, max(image.size) // 150)
    ImageDraw.Draw(image).rectangle(corners.ravel().tolist(), outline=OUTLINE, width=width)
