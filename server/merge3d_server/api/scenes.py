"""Stored scenes: upload once, ask many times, and look at a merge."""

import asyncio
import io
from typing import Annotated

import torch
from fastapi import APIRouter, File, Query, Request, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from merge3d.merge import picture
from merge3d.merge.plan import Plan
from merge3d.options import Options
from merge3d.scene import Scene, common_height
from merge3d.terms import kept_count
from merge3d_server.api.errors import ERRORS
from merge3d_server.job import Job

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
    frames = [frame for part in await intake.read(form.frames) for frame in part]
    tokens = len(frames) * intake.reader.layout.tokens(common_height(frames))
    return StoredScene(id=intake.scenes.add(frames), frames=len(frames), visual_tokens=tokens)


@router.delete("/{scene_id}")
async def delete(scene_id: str, request: Request) -> Deleted:
    request.app.state.intake.scenes.delete(scene_id)
    return Deleted(id=scene_id)


@router.get("/{scene_id}/merge")
async def merge(scene_id: str, query: Annotated[Options, Query()], request: Request) -> Merge:
    """Which tokens a request with these options keeps, and what merges into them."""
    scene, options, plan = await _plan(scene_id, query, request)
    rows, columns = request.app.state.intake.reader.layout.grid(scene.height)
    return Merge(
        kept=plan.kept.tolist(),
        assignment=plan.assignment.tolist(),
        frames=len(scene.digests),
        rows=rows,
        columns=columns,
        picture_columns=picture.sheet_columns(len(scene.digests)),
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
    scene, _, plan = await _plan(scene_id, query, request)
    layout, file = request.app.state.intake.reader.layout, io.BytesIO()
    await asyncio.to_thread(
        lambda: picture.draw(scene, layout, plan).save(file, "PNG", compress_level=1)
    )
    return Response(file.getvalue(), media_type="image/png")


async def _plan(scene_id: str, query: Options, request: Request) -> tuple[Scene, Options, Plan]:
    engine, intake = request.app.state.engine_client, request.app.state.intake
    options = engine.renderer.options(query.only(request.query_params))
    scene = await asyncio.to_thread(Scene.of, intake.scenes.get(scene_id), options.fit)
    total = len(scene.digests) * intake.reader.layout.tokens(scene.height)
    if kept_count(total, options.retention) == total:
        return scene, options, Plan.identity(total)
    job = Job(digests=scene.digests, options=options).model_dump_json()
    arguments = job, scene.pixels.numpy().tobytes(), list(scene.pixels.shape)
    kept, assignment = (await engine.collective_rpc("merge3d_plan", args=arguments))[0]
    return scene, options, Plan(torch.tensor(kept), torch.tensor(assignment))
