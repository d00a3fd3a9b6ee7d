"""Stored scenes: upload once, ask many times, and look at a merge."""

import asyncio
import io
from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Request, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from merge3d.layers.groups import kept_count
from merge3d.merge import picture
from merge3d.merge.plan import Plan
from merge3d.options import Options
from merge3d.scene import Scene
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.intake import uploaded

router = APIRouter(prefix="/v1/scenes", responses=ERRORS)


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    frames: list[UploadFile] = Field(min_length=1, description="Images in order, or one video.")


class StoredScene(BaseModel):
    id: str = Field(description="The image URL `scene:ID` stands for all the frames.")
    frames: int
    visual_tokens: int = Field(description="Before merging.")


class Deleted(BaseModel):
    id: str
    deleted: bool = True


class Merge(BaseModel):
    """Tokens are numbered by frame, then row, then column."""

    kept: list[int] = Field(description="The tokens that stay, ascending.")
    assignment: list[int] = Field(description="Each token's index into `kept`; -1 if dropped.")
    frames: int
    rows: int
    columns: int
    picture_columns: int = Field(description="Frames across in merge.png.")
    options: Options


@router.post("", response_model=StoredScene)
@with_cancellation
async def store(form: Annotated[Upload, File()], raw_request: Request) -> StoredScene:
    """Keep a scene in memory until it is deleted, evicted or the server stops."""
    intake = raw_request.app.state.intake
    frames = [frame for part in await intake.read(uploaded(form.frames)) for frame in part]
    scene_id, scene = intake.scenes.add(frames), intake.layout.scene(frames)
    raw_request.app.state.encoders.prepare(scene, intake.options({}))
    return StoredScene(id=scene_id, frames=len(frames), visual_tokens=scene.tokens)


@router.delete("/{scene_id}")
async def delete(scene_id: str, request: Request) -> Deleted:
    intake = request.app.state.intake
    request.app.state.encoders.abandon(intake.layout.scene(intake.scenes.pop(scene_id)))
    return Deleted(id=scene_id)


@router.get("/{scene_id}/merge", response_model=Merge)
async def merge(scene_id: str, query: Annotated[Options, Query()], request: Request) -> Any:
    """Which tokens a request with these options keeps, and what merges into them."""
    if not (found := await _plan(scene_id, request, query)):
        return Response(status_code=499)
    scene, options, plan = found
    return Merge(
        kept=plan.kept.tolist(),
        assignment=plan.assignment.tolist(),
        frames=len(scene.views),
        rows=scene.grid[0],
        columns=scene.grid[1],
        picture_columns=picture.sheet_columns(len(scene.views)),
        options=options,
    )


@router.get(
    "/{scene_id}/merge.png",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
async def merge_png(
    scene_id: str, query: Annotated[Options, Query()], request: Request
) -> Response:
    """The groups drawn over the frames. At retention 1, the frames as the model sees them."""
    if not (found := await _plan(scene_id, request, query)):
        return Response(status_code=499)
    (scene, _, plan), layout, file = found, request.app.state.intake.layout, io.BytesIO()
    await asyncio.to_thread(
        lambda: picture.draw(scene, layout, plan).save(file, "PNG", compress_level=1)
    )
    return Response(file.getvalue(), media_type="image/png")


@with_cancellation  # which gives None if the client hangs up
async def _plan(scene_id: str, request: Request, query: Options) -> tuple[Scene, Options, Plan]:
    intake = request.app.state.intake
    options = intake.options(query.only(request.query_params))
    scene = intake.layout.scene(intake.scenes.get(scene_id), options.fit)
    if kept_count(scene.tokens, options.retention) == scene.tokens:
        return scene, options, Plan.identity(scene.tokens)
    return scene, options, (await request.app.state.encoders.merge(scene, options)).plan
