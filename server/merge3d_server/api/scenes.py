"""Stored scenes: upload once, extend, ask many times, and open again."""

import asyncio
import io
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import unquote
from weakref import WeakValueDictionary

from fastapi import APIRouter, Depends, File, HTTPException, Path, Query, Request, Response
from pydantic import BaseModel, Field
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from merge3d.capture.archive import Archive, UnknownSceneError
from merge3d.capture.keyframes import shown_count
from merge3d.capture.reading import decode_shot, frames_of, take_shots
from merge3d.capture.shot import Shot
from merge3d.media.images import Decoded
from merge3d.options import Options
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.forms import CaptureForm, FormRoute
from merge3d_server.api.intake import Intake
from merge3d_server.api.store import check_name, id_of

router = APIRouter(prefix="/v1/scenes", responses=ERRORS, route_class=FormRoute)
_preparing = WeakValueDictionary[str, Future[Any]]()  # encodings that began with an upload


async def _scene_id(scene_id: Annotated[str, Path(description="A scene's id or name.")]) -> str:
    return id_of(unquote(scene_id))  # the guard leaves it quoted, since a name may hold a slash


SceneId = Annotated[str, Depends(_scene_id)]


class StoreForm(CaptureForm):
    name: str | None = Field(default=None, description="Keeps the scene on disk, for all clients.")


class StoredScene(BaseModel):
    id: str = Field(description="The image URL `scene:ID` stands for the scene.")
    name: str | None
    frames: int
    visual_tokens: int = Field(description="Of the keyframes, before merging.")


class Keyframe(BaseModel):
    index: int = Field(description="In the scene, from 0.")
    source: str = Field(description="The file's name.")
    time: float | None = Field(description="Seconds into a video.")


class SceneWithKeyframes(StoredScene):
    keyframes: list[Keyframe] = Field(description="In the order that the model sees them.")


class FrameFacts(Keyframe):
    width: int
    height: int
    camera_to_world: list[list[float]] | None


class Scenes(BaseModel):
    object: Literal["list"] = "list"
    data: list[StoredScene]


class Frames(BaseModel):
    object: Literal["list"] = "list"
    data: list[FrameFacts]


class Deleted(BaseModel):
    id: str
    deleted: bool = True


@router.post("", response_model=StoredScene)
@with_cancellation
async def store(form: Annotated[StoreForm, File()], raw_request: Request) -> StoredScene:
    """With no name, the scene stays in memory until it is deleted, evicted or the server stops."""
    intake, encoders = raw_request.app.state.intake, raw_request.app.state.encoders
    options = intake.options({})

    def work(cancelled: threading.Event) -> tuple[StoredScene, Any]:
        if form.name is not None:
            check_name(form.name)
        scene_id = intake.scenes.add(form.name, _shots(intake, form, cancelled))
        _, shots = intake.scenes.keyframes(scene_id, options.keyframes)
        frames = frames_of(intake.reader, list(shots.values()), cancelled)
        return _stored(intake, scene_id), intake.layout.scene(frames, options.fit)

    stored, scene = await intake.run(work)
    if future := encoders.prepare(scene, options):
        _preparing[stored.id] = future
    return stored


@router.post("/{scene_id}/frames", response_model=StoredScene)
@with_cancellation
async def append(
    form: Annotated[CaptureForm, File()], raw_request: Request, scene_id: SceneId
) -> StoredScene:
    """Add frames at the scene's end: all of them, or none."""
    intake = raw_request.app.state.intake

    def work(cancelled: threading.Event) -> StoredScene:
        intake.scenes.get(scene_id).header()
        intake.scenes.append(scene_id, _shots(intake, form, cancelled))
        return _stored(intake, scene_id)

    return await intake.run(work)


@router.get("")
def named(request: Request) -> Scenes:
    """The scenes that have names."""
    intake, scenes = request.app.state.intake, []
    for scene_id in intake.scenes.named():
        with suppress(UnknownSceneError):  # deleted meanwhile
            scenes.append(_stored(intake, scene_id))
    return Scenes(data=sorted(scenes, key=lambda scene: scene.name or ""))


@router.get("/{scene_id}")
def show(
    scene_id: SceneId, query: Annotated[Options, Query()], request: Request
) -> SceneWithKeyframes:
    """The scene, and the frames that a request with these options shows the model."""
    intake = request.app.state.intake
    options = intake.options(query.only(request.query_params))
    header, shots = intake.scenes.keyframes(scene_id, options.keyframes)
    return SceneWithKeyframes(
        id=scene_id,
        name=header.name,
        frames=header.frames,
        visual_tokens=intake.layout.tokens([shot.size for shot in shots.values()]),
        keyframes=[Keyframe(index=i, source=s.source, time=s.time) for i, s in shots.items()],
    )


@router.delete("/{scene_id}")
async def delete(scene_id: SceneId, request: Request) -> Deleted:
    await asyncio.to_thread(request.app.state.intake.scenes.delete, scene_id)
    if future := _preparing.get(scene_id):
        future.cancel()
    return Deleted(id=scene_id)


@router.get("/{scene_id}/frames")
def frames(
    scene_id: SceneId, request: Request, index: Annotated[list[int] | None, Query()] = None
) -> Frames:
    """Every frame, or those asked for, with its size as sent and its pose."""
    archive = request.app.state.intake.scenes.get(scene_id)
    shots = archive.shots(index or range(archive.header().frames))
    return Frames(data=[_facts(*pair) for pair in shots.items()])


@router.get(
    "/{scene_id}/frames/{index}",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
def frame(
    scene_id: SceneId,
    index: int,
    request: Request,
    side: Annotated[int, Query(gt=0, le=4096, description="The longest side wanted.")] = 4096,
) -> Response:
    """That frame, upright and in sRGB."""

    def encode(seen: Decoded) -> bytes:
        seen.image.thumbnail((side, side))
        seen.image.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return file.getvalue()

    intake = request.app.state.intake
    shot = shot_of(intake.scenes.get(scene_id), index)
    return Response(decode_shot(intake.reader, shot, encode), media_type="image/png")


def shot_of(archive: Archive, index: int, status: int = 404) -> Shot:
    if not 0 <= index < (count := archive.header().frames):
        raise HTTPException(status, f"there is no frame {index}: the scene has 0 to {count - 1}")
    return archive.shots([index])[index]


def _shots(intake: Intake, form: CaptureForm, cancelled: threading.Event) -> list[Shot]:
    parts = take_shots(intake.reader, form.files(), form.ranges(), cancelled)
    return [shot for part in parts for shot in part]


def _stored(intake: Intake, scene_id: str) -> StoredScene:
    """Keyframes are chosen only if the count of tokens depends on them, so appending is quick."""
    archive, asked = intake.scenes.get(scene_id), intake.settings.defaults.keyframes
    header, sizes = archive.header(), archive.sizes()
    if len(sizes) == 1:
        sizes *= shown_count(header.frames, asked, intake.settings.max_frames)
    else:
        sizes = [shot.size for shot in intake.scenes.keyframes(scene_id, asked)[1].values()]
    tokens = intake.layout.tokens(sizes)
    return StoredScene(id=scene_id, name=header.name, frames=header.frames, visual_tokens=tokens)


def _facts(index: int, shot: Shot) -> FrameFacts:
    return FrameFacts(
        index=index,
        source=shot.source,
        time=shot.time,
        width=shot.size[0],
        height=shot.size[1],
        camera_to_world=shot.camera.pose if shot.camera else None,
    )
