"""Stored scenes: upload once, extend, ask many times, and open again."""

import asyncio
import io
import threading
from concurrent.futures import Future
from typing import Annotated, Any, Literal
from urllib.parse import unquote
from weakref import WeakValueDictionary

from fastapi import APIRouter, Depends, File, Header, HTTPException, Path, Query, Request, Response
from pydantic import BaseModel, Field
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from merge3d.capture.archive import Archive
from merge3d.capture.keyframes import choose, shown_count
from merge3d.capture.reading import decode_shot, frames_of, take_shots
from merge3d.capture.shot import Shot
from merge3d.errors import DamagedSceneError
from merge3d.media.images import Decoded
from merge3d.options import Options
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.forms import CaptureForm, FormRoute
from merge3d_server.api.intake import Intake
from merge3d_server.api.store import Summary, check_name, id_of

router = APIRouter(prefix="/v1/scenes", responses=ERRORS, route_class=FormRoute)
_preparing = WeakValueDictionary[str, Future[Any]]()  # encodings that began with an upload


async def _scene_id(scene_id: Annotated[str, Path(description="A scene's id or name.")]) -> str:
    return id_of(unquote(scene_id))  # the guard leaves it quoted, since a name may hold a slash


SceneId = Annotated[str, Depends(_scene_id)]
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="A write that is sent again with its key changes nothing."),
]


class StoreForm(CaptureForm):
    name: str | None = Field(default=None, description="Keeps the scene on disk, for all clients.")


class AppendForm(CaptureForm):
    only_new: bool = Field(default=False, description="Leave out frames that the scene has.")


class StoredScene(BaseModel):
    id: str = Field(description="The image URL `scene:ID` stands for the scene.")
    name: str | None
    frames: int
    visual_tokens: int = Field(description="Of the keyframes, before merging.")


class GrownScene(StoredScene):
    added: int = Field(description="How many frames this request added.")
    skipped: int = Field(description="With `only_new`: how many the scene had already.")


class Keyframe(BaseModel):
    index: int = Field(description="In the scene, from 0.")
    source: str = Field(description="The file's name.")
    time: float | None = Field(description="Seconds into a video.")


class SceneWithKeyframes(StoredScene):
    revision: str = Field(description="Changes whenever the scene grows or is replaced.")
    keyframes: list[Keyframe] = Field(description="In the order that the model sees them.")


class FrameFacts(Keyframe):
    width: int
    height: int
    camera_to_world: list[list[float]] | None


class Unreadable(BaseModel):
    id: str
    reason: str


class Scenes(BaseModel):
    object: Literal["list"] = "list"
    data: list[StoredScene]
    unreadable: list[Unreadable] = Field(description="Scenes whose file is damaged or locked.")


class Frames(BaseModel):
    object: Literal["list"] = "list"
    data: list[FrameFacts]


class Deleted(BaseModel):
    id: str
    deleted: bool = True


@router.post("", response_model=StoredScene)
@with_cancellation
async def store(
    form: Annotated[StoreForm, File()], raw_request: Request, idempotency_key: IdempotencyKey = None
) -> StoredScene:
    """With no name, the scene stays in memory until it is deleted, evicted or the server stops."""
    intake, encoders = raw_request.app.state.intake, raw_request.app.state.encoders
    options = intake.options({})

    def work(cancelled: threading.Event) -> tuple[Summary, Any]:
        if form.name is not None:
            check_name(form.name)
        shots = _shots(intake, form, cancelled)
        count = shown_count(len(shots), options.keyframes, intake.settings.max_frames)
        shown = [shots[index] for index in choose(shots, count)]
        scene = intake.layout.scene(frames_of(intake.reader, shown, cancelled), options.fit)
        return intake.scenes.add(form.name, shots, idempotency_key), scene

    summary, scene = await intake.run(work)
    if future := encoders.prepare(scene, options):
        _preparing[summary.id] = future
    return _stored(intake, summary)


@router.post("/{scene_id}/frames", response_model=GrownScene)
@with_cancellation
async def append(
    form: Annotated[AppendForm, File()],
    raw_request: Request,
    scene_id: SceneId,
    idempotency_key: IdempotencyKey = None,
) -> StoredScene:
    """Add frames at the scene's end: all of them, or none."""
    intake = raw_request.app.state.intake

    def work(cancelled: threading.Event) -> StoredScene:
        intake.scenes.get(scene_id)  # an unknown scene is refused before any frame is decoded
        shots = _shots(intake, form, cancelled)
        summary = intake.scenes.append(scene_id, shots, idempotency_key, form.only_new)
        skipped = len(shots) - summary.added
        return GrownScene(**dict(_stored(intake, summary)), added=summary.added, skipped=skipped)

    return await intake.run(work)


@router.get("")
async def named(request: Request) -> Scenes:
    """The scenes that have names."""
    intake = request.app.state.intake
    summaries, faults = await asyncio.to_thread(intake.scenes.named)
    scenes = []
    for summary in summaries:
        try:
            scenes.append(_stored(intake, summary))
        except (ValueError, TypeError, ArithmeticError):
            faults[summary.id] = str(DamagedSceneError("its name or a frame's size is wrong"))
    return Scenes(
        data=sorted(scenes, key=lambda scene: scene.name or ""),
        unreadable=[Unreadable(id=id, reason=reason) for id, reason in faults.items()],
    )


@router.get("/{scene_id}")
def show(
    scene_id: SceneId, query: Annotated[Options, Query()], request: Request
) -> SceneWithKeyframes:
    """The scene, and the frames that a request with these options shows the model."""
    intake = request.app.state.intake
    options = intake.options(query.only(request.query_params))
    header, shots = intake.scenes.keyframes(intake.scenes.get(scene_id), options.keyframes)
    return SceneWithKeyframes(
        id=scene_id,
        name=header.name,
        frames=header.frames,
        revision=f"{header.nonce}-{header.frames}",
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
    shots = shots_of(request.app.state.intake.scenes.get(scene_id), index)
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
    shot = shots_of(intake.scenes.get(scene_id), [index])[index]
    return Response(decode_shot(intake.reader, shot, encode), media_type="image/png")


def shots_of(archive: Archive, indices: list[int] | None, status: int = 404) -> dict[int, Shot]:
    try:
        return archive.shots(indices)
    except IndexError as error:
        raise HTTPException(status, str(error)) from None


def _shots(intake: Intake, form: CaptureForm, cancelled: threading.Event) -> list[Shot]:
    parts = take_shots(intake.reader, form.files(), form.ranges(), cancelled)
    return [shot for part in parts for shot in part]


def _stored(intake: Intake, summary: Summary) -> StoredScene:
    name, _, frames = summary.header
    tokens = intake.layout.tokens(summary.sizes)
    return StoredScene(id=summary.id, name=name, frames=frames, visual_tokens=tokens)


def _facts(index: int, shot: Shot) -> FrameFacts:
    return FrameFacts(
        index=index,
        source=shot.source,
        time=shot.time,
        width=shot.size[0],
        height=shot.size[1],
        camera_to_world=shot.camera.pose if shot.camera else None,
    )
