"""Work on stored scenes that needs no question, done while nobody is waiting for an answer.

A scene gets its index first, with the detector's boxes. A long or named one then gets its overview,
and the engine reads that. Then come the frames that a question may choose, as far as the encoders'
cache has room, and last a long scene's inventory.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from merge3d.capture.archive import Archive
from merge3d.capture.keyframes import focus_count
from merge3d.media.files import evenly_spaced
from merge3d.options import Options
from merge3d.scene import Scene
from merge3d_server.api.errors import STATUSES
from merge3d_server.encoding.handle import EncoderError
from merge3d_server.prompting.builder import exact
from merge3d_server.prompting.media import STORED
from merge3d_server.prompting.turns import Turn
from merge3d_server.prompting.urls import MediaUrl
from merge3d_server.settings import MB

if TYPE_CHECKING:
    from merge3d_server.api.services import Services

FAULTS: tuple[type[Exception], ...] = (*STATUSES, EncoderError)
INDEX_PATIENCE = 5  # seconds. A long or named scene's index advances under any load
FRAME_COPIES = 2.5  # of a frame's rows in the encoders' cache, with its keys and scores
CACHE_SHARE = 0.5  # of that cache, what one scene's frames may take


class Preparer:
    def __init__(self, app: "Services", row_bytes: int, on_cpu: bool) -> None:
        """Encoders `on_cpu` share the engine's cores, so they wait until the server is idle."""
        self._app, self._row_bytes, self._on_cpu = app, row_bytes, on_cpu
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._noticed = LRUCache[str, bool](1024)
        self._encoded = LRUCache[bytes, bool](2**16)  # pictures
        self._turn = asyncio.Lock()  # one step of one scene at a time
        self._indexing: dict[str, bool] = {}  # whether each has grown since its pass began

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, scene_id: str) -> None:
        """For a scene that is new, or has grown."""
        if scene_id in self._indexing:  # starting again and again, it would never get anywhere
            self._indexing[scene_id] = True
            return
        self.stop(scene_id)
        self._noticed[scene_id] = True
        self._tasks[scene_id] = asyncio.create_task(self._prepare(scene_id))

    def notice(self, scene_id: str, unfinished: bool = False) -> None:
        """For a scene that is used, and may come from an earlier run or from another server."""
        if scene_id not in self._tasks and (unfinished or scene_id not in self._noticed):
            self.start(scene_id)

    def stop(self, scene_id: str) -> None:
        self._indexing.pop(scene_id, None)
        if task := self._tasks.pop(scene_id, None):
            task.cancel()

    async def _prepare(self, scene_id: str) -> None:
        app, options = self._app, self._app.options({})
        try:
            self._indexing[scene_id] = True
            while self._indexing[scene_id]:
                self._indexing[scene_id] = False
                archive = await asyncio.to_thread(app.store.get, scene_id)
                header = await asyncio.to_thread(archive.header)
                is_long = focus_count([header.frames], options, app.settings.max_frames) > 0
                is_kept = is_long or bool(header.name)
                await self._index(scene_id, archive, INDEX_PATIENCE if is_kept else None)
            del self._indexing[scene_id]
            if is_kept:
                await self._when_idle(scene_id, partial(self._overview, scene_id, options))
            if is_long:
                await self._frames(scene_id, archive, exact(options))
                await self._when_idle(scene_id, partial(self._inventory, archive))
        except FAULTS as error:  # a request would meet it too, and report it
            logging.debug("merge3d: a scene was not prepared: %s", error)
        finally:
            if self._tasks.get(scene_id) is asyncio.current_task():
                del self._tasks[scene_id]
                self._indexing.pop(scene_id, None)

    async def _index(self, scene_id: str, archive: Archive, patience: float | None) -> None:
        if self._app.index is None:
            return
        finder = self._app.finder
        batches = chain(self._app.index.fill(archive, True), finder.fill(archive) if finder else ())
        while True:
            if self._on_cpu:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._app.activity.idle.wait(), patience)
            async with self._turn:
                await asyncio.to_thread(self._app.store.get, scene_id)  # or it has gone
                if await asyncio.to_thread(next, batches, None) is None:
                    return

    async def _overview(self, scene_id: str, options: Options) -> None:
        app, media = self._app, [MediaUrl(STORED + scene_id)]
        await self._encode((await app.media.load(media, options)).scene, options)
        if app.layout.joint and options.focus != 0:
            return  # its tokens will depend on the frames that the question chooses

        async def write(messages: list[Any], engine: Any) -> None:
            await app.prompts.build([Turn({"role": "user"}, [None, "?"])], media, options, engine)

        await app.hook.prefill(write)

    async def _frames(self, scene_id: str, archive: Archive, options: Options) -> None:
        app, settings = self._app, self._app.settings
        digests = await asyncio.to_thread(archive.digests)
        firsts = {digest: index for index, digest in enumerate(digests)}
        frame_bytes = FRAME_COPIES * app.layout.most_tokens * self._row_bytes
        room = int(CACHE_SHARE * settings.encoder_cache_mb * MB / frame_bytes)
        wanted = evenly_spaced(sorted(firsts.values()), room)
        wanted = [index for index in wanted if digests[index] not in self._encoded]

        async def encode(indices: list[int]) -> None:
            def load(cancelled: Any) -> Scene:
                frames = app.reader.at_model_size(archive.frames(indices), cancelled)
                return app.layout.scene(list(frames.values()), options.fit)

            await self._encode(await app.media.run(load), options)
            self._encoded.update({digests[index]: True for index in indices})

        batch = 1 if self._on_cpu else settings.encoder_batch
        for start in range(0, len(wanted), batch):
            await self._when_idle(scene_id, partial(encode, wanted[start : start + batch]))

    async def _inventory(self, archive: Archive) -> None:
        if finder := self._app.finder:
            await self._app.media.run(partial(finder.inventory, archive))

    async def _encode(self, scene: Scene, options: Options) -> None:
        await asyncio.wrap_future(self._app.encoders.prepare(scene, options))

    async def _when_idle(self, scene_id: str, step: Callable[[], Awaitable[None]]) -> None:
        """A request stops the step, which then starts again. What it has finished stays cached."""
        activity = self._app.activity
        while True:
            await activity.idle.wait()
            if self._indexing:  # a question would wait for that, and not for this
                await asyncio.sleep(0.2)
                continue
            async with self._turn:
                await asyncio.to_thread(self._app.store.get, scene_id)  # or it has gone
                if not activity.idle.is_set():
                    continue
                work, request = map(asyncio.ensure_future, (step(), activity.busy.wait()))
                try:
                    await asyncio.wait([work, request], return_when=asyncio.FIRST_COMPLETED)
                    if work.done() and not work.cancelled():
                        work.result()  # raises what it raised
                        return
                finally:
                    work.cancel()
                    request.cancel()
