"""Stored scenes: the named ones in a folder, and the others in memory while there is room."""

import logging
import math
import re
import secrets
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive, Header, UnknownSceneError
from merge3d.capture.keyframes import choose, shown_count
from merge3d.capture.shot import Shot
from merge3d.errors import InputError
from merge3d_server.settings import MB, Settings

MAX_NAME = 200
_ID = re.compile("[0-9a-f]{32}")


def id_of(name: str) -> str:
    """A name's id, which also names its file. An id is its own."""
    text = unicodedata.normalize("NFC", name).encode(errors="replace")
    return name if _ID.fullmatch(name) else sha256(text).hexdigest()[:32]


def check_name(name: str) -> None:
    control = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if control or len(name) > MAX_NAME or name.strip() in ("", ".", "..") or _ID.fullmatch(name):
        raise InputError(
            f"name must be 1 to {MAX_NAME} printable characters, and not an id, '.' or '..'"
        )


class SceneStore:
    """Each method takes an id or a name."""

    def __init__(self, settings: Settings) -> None:
        self.cache: ByteCache[Archive] = ByteCache(settings.scene_store_mb * MB)
        self._chosen: ByteCache[list[int]] = ByteCache(MB)
        self._folder, self._max_frames = Path(settings.scene_dir).expanduser(), settings.max_frames
        self._most = settings.most_frames

    def add(self, name: str | None, shots: Sequence[Shot]) -> str:
        if name:
            with suppress(OSError):  # SQLite then says that it cannot open its file
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._on_disk(id_of(name)).create(name, shots)
            return id_of(name)
        (archive := Archive()).create(None, shots)
        if not self.cache.put(scene_id := secrets.token_hex(16), archive, archive.nbytes()):
            raise InputError(f"the scene is larger than the store's {self.cache.capacity // MB} MB")
        return scene_id

    def append(self, scene: str, shots: Sequence[Shot]) -> None:
        archive = self.get(scene)
        archive.append(shots, self._most, math.inf if archive.path else self.cache.capacity)
        if not archive.path:
            self.cache.put(scene, archive, archive.nbytes())

    def get(self, scene: str) -> Archive:
        return self.cache.get(scene) or self._on_disk(id_of(scene))

    def delete(self, scene: str) -> None:
        if not self.cache.pop(scene):
            self.get(scene).delete()

    def named(self) -> Iterator[str]:
        for path in self._folder.glob("*.sqlite"):
            try:
                Archive(path).header()
            except UnknownSceneError:  # it has just gone, or was never finished
                continue
            except (InputError, sqlite3.Error) as error:
                logging.warning("merge3d: %s cannot be read: %s", path, error)
                continue
            if _ID.fullmatch(path.stem):
                yield path.stem

    def keyframes(self, scene: str, asked: int | None) -> tuple[Header, dict[int, Shot]]:
        """The frames that the model sees, by their index."""
        archive = self.get(scene)
        header = archive.header()
        key = header, (count := shown_count(header.frames, asked, self._max_frames))
        if chosen := self._chosen.get(key):
            return header, archive.shots(chosen)
        shots = archive.shots(range(header.frames))
        self._chosen.put(key, chosen := choose(list(shots.values()), count), 256 + 32 * count)
        return header, {index: shots[index] for index in chosen}

    def _on_disk(self, scene_id: str) -> Archive:
        return Archive(self._folder / f"{scene_id}.sqlite")
