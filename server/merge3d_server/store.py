"""Stored scenes: the named ones in a folder, and the others in memory while there is room."""

import secrets
import threading
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive, Header, Receipt
from merge3d.capture.folder import ID, SceneFolder
from merge3d.capture.keyframes import choose, focus_count, keyframe_count
from merge3d.capture.stored import DIGEST_BYTES, StoredFrame
from merge3d.errors import ConflictError, InputError, KeyReusedError, UnknownSceneError
from merge3d_server.settings import MB, Settings

MAX_NAME = 200
LIST_SECONDS = 2  # how long a list waits for locked files, in all


@dataclass(frozen=True)
class SceneSummary:
    id: str
    header: Header
    sizes: list[tuple[int, int]]  # of the frames that the model sees by default
    added: int = 0  # frames, by the write that this describes
    reason: str | None = None  # why it has no metres after that write


def id_of(name: str) -> str:
    """A name's id, which also names its folder. An id is its own."""
    text = unicodedata.normalize("NFC", name).encode(errors="replace")
    return name if ID.fullmatch(name) else sha256(text).hexdigest()[:32]


def check_name(name: str) -> None:
    control = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if control or len(name) > MAX_NAME or name.strip() in ("", ".", "..") or ID.fullmatch(name):
        raise InputError(
            f"name must be 1 to {MAX_NAME} printable characters, and not an id, '.' or '..'"
        )


class SceneStore:
    """`scene` is an id or a name. A write that comes again with the same `key` changes nothing.

    A write is described inside its transaction, so nothing can fail once it has taken effect.
    """

    def __init__(self, settings: Settings) -> None:
        self.cache: ByteCache[Archive] = ByteCache(settings.scene_store_mb * MB)
        self._settings = settings
        self._secret = secrets.token_hex(16)
        self._cache_lock = threading.Lock()
        quota = settings.scene_dir_mb and settings.scene_dir_mb * MB
        self.folder = SceneFolder(Path(settings.scene_dir).expanduser(), quota)
        self.folder.sweep()

    def add(
        self, name: str | None, frames: Sequence[StoredFrame], key: str | None = None
    ) -> SceneSummary:
        return self._add_named(name, frames, key) if name else self._add_unnamed(frames, key)

    def append(
        self,
        scene: str,
        frames: Sequence[StoredFrame],
        key: str | None = None,
        only_new: bool = False,
    ) -> SceneSummary:
        archive = self.get(scene)
        summary = self._write(id_of(scene), archive, frames, key, only_new)
        if not archive.path:
            with self._cache_lock:
                if not self.cache.get(scene):  # it was deleted or evicted meanwhile
                    raise UnknownSceneError
                self.cache.put(scene, archive, archive.nbytes())
        return summary

    def edit(
        self,
        archive: Archive,
        kept: Callable[[], Sequence[StoredFrame]],
        key: str | None = None,
        request: str = "",
    ) -> None:
        """`kept` gives the scene's frames as they are to be, while no other write can run."""
        digest = sha256(request.encode()).digest()
        with archive.transaction(writing=True):
            archive.header()  # which refuses a later format
            if _receipt(archive, key, digest):
                return
            if not (frames := kept()):
                raise InputError("a scene needs at least one frame: delete the scene instead")
            archive.rewrite(frames)
            if key:
                archive.keep_receipt(key, Receipt(digest, 0))

    def get(self, scene: str) -> Archive:
        in_memory = self.cache.get(scene)
        return in_memory.fresh() if in_memory else Archive(self.folder.find(id_of(scene)))

    def delete(self, scene: str) -> None:
        with self._cache_lock:
            if self.cache.pop(scene):
                return
        self.folder.delete(id_of(scene))

    def named(self) -> tuple[list[SceneSummary], dict[str, str]]:
        """The named scenes, and for each id whose file cannot be read, the reason."""
        deadline = time.monotonic() + LIST_SECONDS
        summaries, faults = [], {}
        for scene_id in self.folder.ids():
            try:
                patience = max(0.02, deadline - time.monotonic())
                archive = Archive(self.folder.find(scene_id), patience)
                summaries.append(self._summary(scene_id, archive))
            except UnknownSceneError:
                continue
            except Exception as error:  # a damaged file can hold any value
                faults[scene_id] = str(error)
        return summaries, faults

    def _add_unnamed(self, frames: Sequence[StoredFrame], key: str | None) -> SceneSummary:
        scene_id = id_of(f"{self._secret} {key or secrets.token_hex(16)}")
        archive = Archive()
        archive.create(None)
        summary = self._write(scene_id, archive, frames, key)
        with self._cache_lock:
            if earlier := self.cache.get(scene_id):
                return self._write(scene_id, earlier.fresh(), frames, key)  # which has a receipt
            self.cache.put(scene_id, archive, archive.nbytes())
        return summary

    def _add_named(self, name: str, frames: Sequence[StoredFrame], key: str | None) -> SceneSummary:
        scene_id = id_of(name)
        try:
            self.folder.check_free(scene_id)
            with self.folder.new_file() as file:
                archive = Archive(file)
                with archive.transaction(writing=True):
                    archive.create(name)
                    summary = self._write(scene_id, archive, frames, key)
                self.folder.publish(file, scene_id)
            return summary
        except ConflictError:
            with suppress(UnknownSceneError):
                existing = self.get(name)
                if key and existing.receipt(key):
                    return self._write(scene_id, existing, frames, key)
            raise

    def _write(
        self,
        scene_id: str,
        archive: Archive,
        frames: Sequence[StoredFrame],
        key: str | None,
        only_new: bool = False,
    ) -> SceneSummary:
        request = sha256(repr([(f.key, _numbers(f), f.time) for f in frames]).encode()).digest()
        with archive.transaction(writing=True):
            count = archive.header().frames
            if receipt := _receipt(archive, key, request):
                return self._written(scene_id, archive, receipt.added)
            if only_new:
                frames = _new_frames(archive, frames)
            total, most = count + len(frames), self._settings.most_frames
            if total > most:
                raise InputError(f"the scene would have {total} frames; the limit is {most}")
            archive.keep_receipt(key or secrets.token_hex(16), Receipt(request, len(frames)))
            archive.append(frames, self._size_check(archive))
            if archive.path and frames:  # other writes may have taken room meanwhile
                self._size_check(archive)(archive.nbytes())
            return self._written(scene_id, archive, len(frames))

    def _written(self, scene_id: str, archive: Archive, added: int) -> SceneSummary:
        summary = self._summary(scene_id, archive)
        return replace(summary, added=added, reason=archive.verdict().reason)

    def _size_check(self, archive: Archive) -> Callable[[int], None]:
        room = self.folder.room_for(archive.path) if archive.path else self.cache.capacity

        def check(nbytes: int) -> None:
            if nbytes > room and archive.path:
                raise OSError("named scenes would pass their quota, --scene-dir-mb: delete some")
            if nbytes > room:
                raise InputError(f"the scene would be larger than the store's {room // MB} MB")

        return check

    def _summary(self, scene_id: str, archive: Archive) -> SceneSummary:
        """Keyframes are chosen only if their sizes differ, so that appending is quick."""
        with archive.transaction():
            header, sizes = archive.header(), archive.sizes()
            options, most = self._settings.defaults, self._settings.max_frames
            focus = focus_count([header.frames], options, most)
            count = keyframe_count(header.frames, options, focus, most)
            if len(sizes) == 1:
                return SceneSummary(scene_id, header, sizes * count)
            frames = archive.frames()
        chosen = choose(list(frames.values()), count)
        return SceneSummary(scene_id, header, [frames[index].size for index in chosen])


def _receipt(archive: Archive, key: str | None, request: bytes) -> Receipt | None:
    """Of this write, if it has been done before."""
    receipt = archive.receipt(key) if key else None
    if receipt and receipt.request != request:
        raise KeyReusedError("this Idempotency-Key has been used for other frames")
    return receipt


def _new_frames(archive: Archive, frames: Sequence[StoredFrame]) -> list[StoredFrame]:
    """Those that the scene lacks. A view that is sent three times and stored twice is new once."""
    stored = archive.unchecked_frames().values()
    unmatched = Counter(map(_identity, stored))
    stored_keys = {frame.key for frame in stored}
    new = []
    for frame in frames:
        if not unmatched[_identity(frame)]:
            new.append(frame)
            continue
        unmatched[_identity(frame)] -= 1
        if frame.key in stored_keys:
            archive.keep_files(frame)
    left = {
        (frame.source, frame.key[:DIGEST_BYTES]) for frame in stored if unmatched[_identity(frame)]
    }
    for frame in new:
        if (frame.source, frame.key[:DIGEST_BYTES]) in left:
            raise ConflictError(
                f"the scene has {frame.source:.100} already, with another depth or camera: "
                "set its cameras, or delete the scene and store it again"
            )
    return new


def _identity(frame: StoredFrame) -> tuple[bytes, str]:
    """A depth image and a camera count only where they measure something."""
    return (frame.key, _numbers(frame)) if frame.voxels else (frame.key[:DIGEST_BYTES], "")


def _numbers(frame: StoredFrame) -> str:
    """Its camera, without what the server has inferred."""
    return repr(frame.camera and frame.camera._replace(turn=1, up=None))
