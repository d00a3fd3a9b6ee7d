"""Stored scenes: the named ones in a folder, and the others in memory while there is room."""

import secrets
import threading
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive, Header, Receipt
from merge3d.capture.folder import ID, SceneFolder
from merge3d.capture.keyframes import choose, shown_count
from merge3d.capture.shot import DIGEST_BYTES, Shot
from merge3d.errors import ConflictError, InputError, KeyReusedError, UnknownSceneError
from merge3d_server.settings import MB, Settings

MAX_NAME = 200
LIST_SECONDS = 2  # how long a list waits for locked files, in all


@dataclass(frozen=True)
class Summary:
    id: str
    header: Header
    sizes: list[tuple[int, int]]  # of the frames that the model sees by default
    added: int = 0  # frames, by the write that this describes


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
        self._chosen: ByteCache[list[int]] = ByteCache(MB)
        self._settings = settings
        self._secret = secrets.token_hex(16)
        self._cache_lock = threading.Lock()
        quota = settings.scene_dir_mb and settings.scene_dir_mb * MB
        self._folder = SceneFolder(Path(settings.scene_dir).expanduser(), quota)
        self._folder.sweep()

    def add(self, name: str | None, shots: Sequence[Shot], key: str | None = None) -> Summary:
        return self._add_named(name, shots, key) if name else self._add_unnamed(shots, key)

    def append(
        self, scene: str, shots: Sequence[Shot], key: str | None = None, only_new: bool = False
    ) -> Summary:
        archive = self.get(scene)
        summary = self._write(id_of(scene), archive, shots, key, only_new)
        if not archive.path:
            with self._cache_lock:
                if self.cache.get(scene) is not archive:  # it was deleted or evicted meanwhile
                    raise UnknownSceneError
                self.cache.put(scene, archive, archive.nbytes())
        return summary

    def get(self, scene: str) -> Archive:
        return self.cache.get(scene) or Archive(self._folder.find(id_of(scene)))

    def delete(self, scene: str) -> None:
        with self._cache_lock:
            if self.cache.pop(scene):
                return
        self._folder.delete(id_of(scene))

    def named(self) -> tuple[list[Summary], dict[str, str]]:
        """The named scenes, and for each id whose file cannot be read, the reason."""
        deadline = time.monotonic() + LIST_SECONDS
        summaries, faults = [], {}
        for scene_id in self._folder.ids():
            try:
                patience = max(0.02, deadline - time.monotonic())
                archive = Archive(self._folder.find(scene_id), patience)
                summaries.append(self._summary(scene_id, archive))
            except UnknownSceneError:
                continue
            except Exception as error:  # a damaged file can hold any value
                faults[scene_id] = str(error)
        return summaries, faults

    def keyframes(self, archive: Archive, asked: int | None) -> tuple[Header, dict[int, Shot]]:
        """The frames that the model sees, by their index."""
        with archive.transaction():
            header = archive.header()
            count = shown_count(header.frames, asked, self._settings.max_frames)
            if chosen := self._chosen.get((header, count)):
                return header, archive.shots(chosen)
            shots = archive.shots()
        chosen = choose(list(shots.values()), count)
        self._chosen.put((header, count), chosen, 256 + 32 * count)
        return header, {index: shots[index] for index in chosen}

    def _add_unnamed(self, shots: Sequence[Shot], key: str | None) -> Summary:
        scene_id = id_of(f"{self._secret} {key or secrets.token_hex(16)}")
        archive = Archive()
        archive.create(None)
        summary = self._write(scene_id, archive, shots, key)
        with self._cache_lock:
            if earlier := self.cache.get(scene_id):
                return self._write(scene_id, earlier, shots, key)  # which finds its receipt
            self.cache.put(scene_id, archive, archive.nbytes())
        return summary

    def _add_named(self, name: str, shots: Sequence[Shot], key: str | None) -> Summary:
        scene_id = id_of(name)
        try:
            self._folder.check_free(scene_id)
            with self._folder.new_file() as file:
                archive = Archive(file)
                with archive.transaction(writing=True):
                    archive.create(name)
                    summary = self._write(scene_id, archive, shots, key)
                self._folder.publish(file, scene_id)
            return summary
        except ConflictError:
            with suppress(UnknownSceneError):
                existing = self.get(name)
                if key and existing.receipt(key):
                    return self._write(scene_id, existing, shots, key)
            raise

    def _write(
        self,
        scene_id: str,
        archive: Archive,
        shots: Sequence[Shot],
        key: str | None,
        only_new: bool = False,
    ) -> Summary:
        request = sha256(repr([(shot.key, shot.camera) for shot in shots]).encode()).digest()
        with archive.transaction(writing=True):
            count = archive.header().frames
            receipt = archive.receipt(key) if key else None
            if receipt:
                if receipt.request != request:
                    raise KeyReusedError("this Idempotency-Key has been used for other frames")
                return self._summary(scene_id, archive, receipt.added)
            if only_new:
                shots = _new_shots(archive, shots)
            total, most = count + len(shots), self._settings.most_frames
            if total > most:
                raise InputError(f"the scene would have {total} frames; the limit is {most}")
            if key:
                archive.keep_receipt(key, Receipt(request, len(shots)))
            archive.append(shots, self._size_check(archive))
            if archive.path and shots:  # other writes may have taken room meanwhile
                self._size_check(archive)(archive.nbytes())
            return self._summary(scene_id, archive, len(shots))

    def _size_check(self, archive: Archive) -> Callable[[int], None]:
        room = self._folder.room_for(archive.path) if archive.path else self.cache.capacity

        def check(nbytes: int) -> None:
            if nbytes > room and archive.path:
                raise OSError("named scenes would pass their quota, --scene-dir-mb: delete some")
            if nbytes > room:
                raise InputError(f"the scene would be larger than the store's {room // MB} MB")

        return check

    def _summary(self, scene_id: str, archive: Archive, added: int = 0) -> Summary:
        """Keyframes are chosen only if their sizes differ, so that appending is quick."""
        with archive.transaction():
            header, sizes = archive.header(), archive.sizes()
            asked = self._settings.defaults.keyframes
            count = shown_count(header.frames, asked, self._settings.max_frames)
            if len(sizes) == 1:
                return Summary(scene_id, header, sizes * count, added)
            shots = archive.shots()  # not through the cache: this transaction may yet be undone
        chosen = choose(list(shots.values()), count)
        return Summary(scene_id, header, [shots[index].size for index in chosen], added)


def _new_shots(archive: Archive, shots: Sequence[Shot]) -> list[Shot]:
    """Those that the scene lacks. A view that is sent three times and stored twice is new once."""
    stored = archive.shots().values()
    unmatched = Counter(map(_identity, stored))
    stored_keys = {shot.key for shot in stored}
    new = []
    for shot in shots:
        if not unmatched[_identity(shot)]:
            new.append(shot)
            continue
        unmatched[_identity(shot)] -= 1
        if shot.key in stored_keys:
            archive.keep_files(shot)
    left = {(shot.source, shot.key[:DIGEST_BYTES]) for shot in stored if unmatched[_identity(shot)]}
    for shot in new:
        if (shot.source, shot.key[:DIGEST_BYTES]) in left:
            raise ConflictError(
                f"the scene has {shot.source:.100} already, with another depth or camera: "
                "to change those, delete the scene and store it again"
            )
    return new


def _identity(shot: Shot) -> tuple[bytes, str]:
    """A depth image and a camera count only where they measure something."""
    return (shot.key, repr(shot.camera)) if shot.voxels else (shot.key[:DIGEST_BYTES], "")
