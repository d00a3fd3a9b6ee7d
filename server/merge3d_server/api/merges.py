"""A look at how a stored scene is merged."""

import asyncio
import io
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from merge3d.merge import picture
from merge3d.merge.plan import Plan
from merge3d.options import Options
from merge3d.scene import Scene
from merge3d_server.adapters.api import with_cancellation
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.scenes import SceneId
from merge3d_server.prompting.media import STORED
from merge3d_server.prompting.urls import MediaUrl

router = APIRouter(prefix="/v1/scenes", responses=ERRORS)


class Merge(BaseModel):
    """Tokens are numbered by frame, then row, then column."""

    kept: list[int] = Field(description="The tokens that stay, ascending.")
    assignment: list[int] = Field(description="Each token's index into `kept`; -1 if dropped.")
    frames: int
    keyframes: list[int] = Field(description="Each of those frames' index in the scene.")
    grids: list[tuple[int, int]] = Field(description="Each frame's rows and columns of tokens.")
    rows: int = Field(description="The most of any frame.")
    columns: int = Field(description="The most of any frame.")
    picture_columns: int = Field(description="Frames across in merge.png.")
    options: Options


@router.get("/{scene_id}/merge", response_model=Merge)
async def merge(scene_id: SceneId, query: Annotated[Options, Query()], request: Request) -> Any:
    """Which tokens a request with these options keeps, and what merges into them."""
    if not (found := await _plan(scene_id, request, query)):
        return Response(status_code=499)
    scene, options, plan = found
    rows, columns = picture.tile(scene)
    return Merge(
        kept=plan.kept.tolist(),
        assignment=plan.assignment.tolist(),
        frames=len(scene.views),
        keyframes=scene.keyframes,
        grids=scene.grids,
        rows=rows,
        columns=columns,
        picture_columns=picture.sheet_columns(len(scene.views)),
        options=options,
    )


@router.get(
    "/{scene_id}/merge.png",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
async def merge_png(
    scene_id: SceneId, query: Annotated[Options, Query()], request: Request
) -> Response:
    """The groups drawn over the frames. At retention 1, the frames as the model sees them."""
    if not (found := await _plan(scene_id, request, query)):
        return Response(status_code=499)
    (scene, _, plan), file = found, io.BytesIO()
    await asyncio.to_thread(lambda: picture.draw(scene, plan).save(file, "PNG", compress_level=1))
    return Response(file.getvalue(), media_type="image/png")


@with_cancellation  # which gives None if the client hangs up
async def _plan(scene_id: str, request: Request, query: Options) -> tuple[Scene, Options, Plan]:
    app = request.app.state.services
    options = app.options(query.only(request.query_params))
    scene = (await app.media.load([MediaUrl(STORED + scene_id)], options)).scene
    if scene.kept_tokens(options.retention) == scene.tokens:
        return scene, options, Plan.identity(scene.tokens)
    return scene, options, (await app.encoders.merge(scene, options)).plan
