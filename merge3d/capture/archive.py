"""A scene as one SQLite database, in a file or in memory. It holds nothing of any model's."""

import json
import secrets
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from merge3d.capture.cameras import Camera
from merge3d.capture.shot import Shot
from merge3d.errors import InputError

VERSION = 1
LOCK_SECONDS = 120  # another process may be writing a whole capture
_TABLES = (
    "scene (name TEXT, nonce TEXT)",
    "frames (number INTEGER PRIMARY KEY, width INT, height INT, source TEXT, time REAL, "
    "camera TEXT, key BLOB)",
    "summaries (number INTEGER PRIMARY KEY, look BLOB, voxels BLOB)",
    "files (key BLOB PRIMARY KEY, picture BLOB, depth BLOB)",
)


class UnknownSceneError(LookupError):
    def __init__(self) -> None:
        super().__init__("no such scene: it was deleted, evicted or never stored here")


class NameTakenError(Exception):
    pass


class Header(NamedTuple):
    name: str | None
    nonce: str  # tells a scene from an earlier one of the same name
    frames: int


class Archive:
    """Frames are only ever added, and each change is one transaction."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._lock = path, threading.Lock()
        self._memory = None if path else sqlite3.connect(":memory:", check_same_thread=False)

    def create(self, name: str | None, shots: Sequence[Shot]) -> Header:
        with self._open("rwc") as db:
            if _version(db):
                raise NameTakenError(f"a scene named {name!r} exists: append to it, or delete it")
            for table in _TABLES:
                db.execute(f"CREATE TABLE {table}")
            db.execute(f"PRAGMA user_version = {VERSION}")
            db.execute("INSERT INTO scene VALUES (?, ?)", (name, secrets.token_hex(16)))
            return _add(db, shots)

    def append(self, shots: Sequence[Shot], max_frames: int, max_bytes: float) -> Header:
        with self._open("rw") as db:
            if (total := _header(db).frames + len(shots)) > max_frames:
                raise InputError(f"the scene would have {total} frames; the limit is {max_frames}")
            header = _add(db, shots)
            if _bytes(db) > max_bytes:
                raise InputError(f"the scene would pass the store's {max_bytes // 2**20} MB")
            return header

    def delete(self) -> None:
        """Under the lock, so that no other process leaves a journal for the next of this name."""
        with self._open("rw") as db:
            if not _version(db):
                raise UnknownSceneError
            if self.path:
                self.path.unlink()

    def header(self) -> Header:
        with self._open() as db:
            return _header(db)

    def nbytes(self) -> int:
        with self._open() as db:
            return _bytes(db)

    def sizes(self) -> list[tuple[int, int]]:
        with self._open() as db:
            return db.execute("SELECT DISTINCT width, height FROM frames").fetchall()

    def shots(self, indices: Iterable[int]) -> dict[int, Shot]:
        with self._open() as db:
            _header(db)
            rows = db.execute(
                "SELECT number, source, time, width, height, key, look, voxels, camera FROM frames "
                "JOIN summaries USING (number) WHERE number IN (SELECT value FROM json_each(?)) "
                "ORDER BY number",
                (json.dumps(list(indices)),),
            ).fetchall()
        return {index: self._shot(*row) for index, *row in rows}

    def _shot(self, source: str, time: float | None, width: int, height: int, *rest: Any) -> Shot:
        key, look, voxels, camera = rest
        picture, depth = (partial(self._file, column, key) for column in ("picture", "depth"))
        camera = camera and Camera(**json.loads(camera))
        return Shot(source, time, (width, height), key, look, voxels, camera, picture, depth)

    def _file(self, column: str, key: bytes) -> bytes:
        with self._open() as db:
            _header(db)
            if row := db.execute(f"SELECT {column} FROM files WHERE key = ?", (key,)).fetchone():
                return row[0]
        raise UnknownSceneError

    @contextmanager
    def _open(self, writing: str = "") -> Iterator[sqlite3.Connection]:
        """A transaction. A reader opens the file for writing too, to undo what a crash left."""
        if self._memory:
            held: Any = self._lock
            db = self._memory
        else:
            assert self.path
            try:
                uri = f"{self.path.absolute().as_uri()}?mode={writing or 'rw'}"
                db = sqlite3.connect(uri, LOCK_SECONDS, uri=True)
            except sqlite3.OperationalError:
                if writing == "rwc" or self.path.exists():
                    raise
                raise UnknownSceneError from None
            held = closing(db)
        with held, db:
            db.execute("PRAGMA synchronous = EXTRA")
            db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield db


def _version(db: sqlite3.Connection) -> int:
    """0 for the empty file that a failed start leaves."""
    return db.execute("PRAGMA user_version").fetchone()[0]


def _header(db: sqlite3.Connection) -> Header:
    if not (version := _version(db)):
        raise UnknownSceneError
    if version > VERSION:
        raise InputError(f"the scene is in format {version}, from a later release: upgrade")
    query = "SELECT name, nonce, (SELECT coalesce(max(number) + 1, 0) FROM frames) FROM scene"
    return Header(*db.execute(query).fetchone())


def _bytes(db: sqlite3.Connection) -> int:
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return db.execute(query).fetchone()[0]


def _add(db: sqlite3.Connection, shots: Sequence[Shot]) -> Header:
    for number, shot in enumerate(shots, _header(db).frames):
        camera = shot.camera and json.dumps(shot.camera._asdict())
        frame = number, *shot.size, shot.source, shot.time, camera, shot.key
        db.execute("INSERT INTO frames VALUES (?, ?, ?, ?, ?, ?, ?)", frame)
        db.execute("INSERT INTO summaries VALUES (?, ?, ?)", (number, shot.look, shot.voxels))
        files = shot.key, shot.picture(), shot.depth()
        db.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", files)
    return _header(db)
