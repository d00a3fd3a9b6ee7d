"""Stored scenes: upload once, extend, ask many times, and open again."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

from fastapi import APIRouter, Depends, File, Header, HTTPException, Path, Query, Request

from merge3d.capture.archive import Archive
from merge3d.capture.keyframes import focus_count, keyframe_count
from merge3d.capture.sequence import FrameSequence
from merge3d.capture.stored import StoredFrame
from merge3d.errors import DamagedSceneError, InputError
from merge3d.index.search import Match
from merge3d.options import Options
from merge3d_server.adapters.api import with_cancellation
from merge3d_server.api import schemas
from merge3d_server.api.errors import ERRORS, STATUSES
from merge3d_server.api.services import App
from merge3d_server.api.uploads import FormRoute
from merge3d_server.prompting.media import STORED
from merge3d_server.prompting.urls import MediaUrl
from merge3d_server.store import SceneSummary, check_name, id_of

router = APIRouter(prefix="/v1/scenes", responses=ERRORS, route_class=FormRoute)
_preparing = WeakValueDictionary[str, Future[Any]]()  # encodings that began with an upload


async def _scene_id(scene_id: Annotated[str, Path(description="A scene's id or name.")]) -> str:
    return id_of(unquote(scene_id))  # the guard leaves it quoted, since a name may hold a slash


SceneId = Annotated[str, Depends(_scene_id)]
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="A write that is sent again with its key changes nothing."),
]


@router.post("", response_model=schemas.NewScene)
@with_cancellation
async def store(
    form: Annotated[schemas.StoreForm, File()],
    raw_request: Request,
    app: App,
    idempotency_key: IdempotencyKey = None,
) -> schemas.NewScene:
    """With no name, the scene stays in memory until it is deleted, evicted or the server stops."""
    notes: list[str] = []

    def work(cancelled: threading.Event) -> SceneSummary:
        if form.name is not None:
            check_name(form.name)
        if not form.copy_of:
            files = form.files(app.settings, cancelled, notes.append)
            frames = app.reader.to_store(files, cancelled)
        elif form.frames or form.capture:
            raise InputError("send files or copy_of, and not both")
        else:
            frames = list(app.store.get(form.copy_of).unchecked_frames().values())
        return app.store.add(form.name, frames, idempotency_key)

    summary, options = await app.media.run(work), app.options({})
    app.preparer.start(summary.id)
    # A question often follows at once, so this does not wait until the server is idle.
    if app.encoders.has_idle_encoder():
        with suppress(*STATUSES):  # it is stored, whatever has become of it since
            loaded = await app.media.load([MediaUrl(STORED + summary.id)], options)
            _preparing[summary.id] = app.encoders.prepare(loaded.scene, options)
    return schemas.NewScene(**dict(_stored(app, summary)), notes=notes)


@router.post("/{scene_id}/frames", response_model=schemas.GrownScene)
@with_cancellation
async def append(
    form: Annotated[schemas.AppendForm, File()],
    raw_request: Request,
    scene_id: SceneId,
    app: App,
    idempotency_key: IdempotencyKey = None,
) -> schemas.GrownScene:
    """Add frames at the scene's end: all of them, or none."""

    def work(cancelled: threading.Event) -> schemas.GrownScene:
        archive = app.store.get(scene_id)  # an unknown scene is refused before any decoding
        with archive.transaction():
            (last,) = archive.unchecked_frames([archive.header().frames - 1]).values()
        notes: list[str] = []
        files = form.files(app.settings, cancelled, notes.append)
        frames = app.reader.to_store(files, cancelled, after=last.camera)
        summary = app.store.append(scene_id, frames, idempotency_key, form.only_new)
        skipped = len(frames) - summary.added
        stored = dict(_stored(app, summary)) | _metres(summary.reason)
        return schemas.GrownScene(**stored, notes=notes, added=summary.added, skipped=skipped)

    grown = await app.media.run(work)
    app.preparer.start(scene_id)
    return grown


@router.get("")
async def named(app: App) -> schemas.Scenes:
    """The scenes that have names."""
    summaries, faults = await asyncio.to_thread(app.store.named)
    scenes = []
    for summary in summaries:
        try:
            scenes.append(_stored(app, summary))
        except (ValueError, TypeError, ArithmeticError):
            faults[summary.id] = str(DamagedSceneError("its name or a frame's size is wrong"))
    return schemas.Scenes(
        data=sorted(scenes, key=lambda scene: scene.name or ""),
        unreadable=[schemas.Unreadable(id=id, reason=reason) for id, reason in faults.items()],
    )


@router.get("/{scene_id}")
async def show(
    scene_id: SceneId, query: Annotated[Options, Query()], request: Request, app: App
) -> schemas.SceneWithKeyframes:
    """The scene, and the frames that a request with these options shows the model."""
    options = app.options(query.only(request.query_params))
    described = await app.media.run(lambda cancelled: describe(app, scene_id, options))
    app.preparer.notice(scene_id, unfinished=bool(app.index) and not described.indexed)
    return described


@router.get("/{scene_id}/search", response_model=schemas.FoundFrames)
@with_cancellation
async def search(
    scene_id: SceneId,
    raw_request: Request,
    app: App,
    query: Annotated[str, Query(description="What to look for.")],
    limit: Annotated[int, Query(gt=0)] = 10,
) -> schemas.FoundFrames:
    """The frames that match a text, best first. It waits for the scene's index."""

    def work(cancelled: threading.Event) -> list[Match]:
        if app.index is None:
            raise InputError("search needs an index, and this server has --index-model none")
        archive = app.store.get(scene_id)
        frames = FrameSequence([archive], [archive.header().frames])
        return app.index.search(frames, query, min(limit, frames.total), cancelled)

    matches = await app.media.run(work)
    app.preparer.notice(scene_id)
    return schemas.FoundFrames(data=[schemas.FoundFrame(**match._asdict()) for match in matches])


@router.delete("/{scene_id}")
async def delete(scene_id: SceneId, app: App) -> schemas.Deleted:
    await asyncio.to_thread(app.store.delete, scene_id)
    app.preparer.stop(scene_id)
    if future := _preparing.get(scene_id):
        future.cancel()
    return schemas.Deleted(id=scene_id)


@router.get("/{scene_id}/frames")
def frames(
    scene_id: SceneId, app: App, index: Annotated[list[int] | None, Query()] = None
) -> schemas.Frames:
    """Every frame, or those asked for, with its size as sent and its pose."""
    found = stored_frames(app.store.get(scene_id), index)
    return schemas.Frames(data=[_facts(*pair) for pair in found.items()])


def stored_frames(
    archive: Archive, indices: list[int] | None, status: int = 404
) -> dict[int, StoredFrame]:
    try:
        return archive.frames(indices)
    except IndexError as error:
        raise HTTPException(status, str(error)) from None


def describe(app: App, scene_id: str, options: Options) -> schemas.SceneWithKeyframes:
    archive, most = app.store.get(scene_id), app.settings.max_frames
    header = archive.header()
    focus = focus_count([header.frames], options, most)
    count = keyframe_count(header.frames, options, focus, most)
    shown = archive.frames(app.loader.keyframes(archive, header.frames, count))
    indexed = min(app.index.count(archive), header.frames) if app.index else 0
    summary = SceneSummary(scene_id, header, [frame.size for frame in shown.values()])
    verdict = archive.verdict()
    described, views = app.finder.progress(archive) if app.finder else (0, 0)
    return schemas.SceneWithKeyframes(
        **dict(_stored(app, summary)),
        **_metres(verdict.reason),
        strays=sorted(verdict.strays),
        up=archive.up(),
        indexed=indexed == header.frames and described == views,
        views=views,
        indexed_views=described,
        indexed_frames=indexed,
        focus=focus,
        revision=f"{header.nonce}-{header.frames}",
        keyframes=[_facts(index, frame) for index, frame in shown.items()],
    )


def _stored(app: App, summary: SceneSummary) -> schemas.StoredScene:
    name, _, frames = summary.header
    tokens = app.layout.tokens(summary.sizes)
    return schemas.StoredScene(id=summary.id, name=name, frames=frames, visual_tokens=tokens)


def _metres(reason: str | None) -> dict[str, Any]:
    return {"metres": reason is None, "reason": reason}


def _facts(index: int, frame: StoredFrame) -> schemas.FrameFacts:
    return schemas.FrameFacts(
        index=index,
        source=frame.source,
        time=frame.time,
        width=frame.size[0],
        height=frame.size[1],
        camera_to_world=frame.camera.pose if frame.camera else None,
    )
