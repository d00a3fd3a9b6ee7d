"""A scene as one SQLite database, in a file or in memory. It holds nothing of any model's."""

import json
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from merge3d.capture.cameras import Camera
from merge3d.capture.stored import DIGEST_BYTES, StoredFrame
from merge3d.errors import BusyError, DamagedSceneError, InputError, UnknownSceneError

VERSION = 2  # format 1 lacks the table of receipts, and gains it at its next write
LOCK_SECONDS = 30  # another process may be writing a whole capture
_TABLES = (
    "scene (name TEXT, nonce TEXT)",
    "frames (number INTEGER PRIMARY KEY, width INT, height INT, source TEXT, time REAL, "
    "camera TEXT, key BLOB)",
    "summaries (number INTEGER PRIMARY KEY, look BLOB, voxels BLOB)",
    "files (key BLOB PRIMARY KEY, picture BLOB, depth BLOB)",
    "receipts (key TEXT PRIMARY KEY, request BLOB, added INT)",
)
_BUSY = "SQLITE_BUSY", "SQLITE_PROTOCOL"
_DAMAGED = "SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"  # the last: a table is missing


class Header(NamedTuple):
    name: str | None
    nonce: str  # tells a scene from an earlier one of the same name
    frames: int


class Receipt(NamedTuple):
    """What a write did."""

    request: bytes  # a digest of what was sent
    added: int  # frames


class Archive:
    """Frames are only ever added. The file must exist, and is empty until `create`."""

    def __init__(self, path: Path | None = None, lock_seconds: float = LOCK_SECONDS) -> None:
        self.path = path
        self._lock_seconds = lock_seconds
        self._lock = threading.RLock()
        self._db = None if path else sqlite3.connect(":memory:", check_same_thread=False)

    @contextmanager
    def transaction(self, writing: bool = False) -> Iterator[sqlite3.Connection]:
        """All calls within it see one state of the scene, and change it together or not at all."""
        with self._lock, self._explain_errors(), ExitStack() as stack:
            if self._db is None:
                self._db = stack.enter_context(closing(self._connect()))
                stack.callback(setattr, self, "_db", None)
            if not self._db.in_transaction:
                stack.enter_context(self._db)  # commits, or rolls back
                self._db.execute("PRAGMA synchronous = EXTRA")
                self._db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield self._db

    def create(self, name: str | None) -> None:
        with self.transaction(writing=True) as db:
            _create_tables(db)
            db.execute("INSERT INTO scene VALUES (?, ?)", (name, secrets.token_hex(16)))

    def append(self, frames: Sequence[StoredFrame], check_size: Callable[[int], None]) -> None:
        """`check_size` gets the archive's bytes after each frame, and raises to refuse them."""
        with self.transaction(writing=True) as db:
            for number, frame in enumerate(frames, self.header().frames):
                camera = frame.camera and json.dumps(frame.camera._asdict())
                facts = number, *frame.size, frame.source, frame.time, camera, frame.key
                summary = number, frame.thumbnail, frame.voxels
                db.execute("INSERT INTO frames VALUES (?, ?, ?, ?, ?, ?, ?)", facts)
                db.execute("INSERT INTO summaries VALUES (?, ?, ?)", summary)
                self.keep_files(frame)
                check_size(self.nbytes())

    def keep_files(self, frame: StoredFrame) -> None:
        """Equal files are kept once. A copy that has been damaged is replaced."""
        with self.transaction(writing=True) as db:
            db.execute(
                "INSERT INTO files VALUES (:key, :picture, :depth) ON CONFLICT (key) DO UPDATE "
                "SET picture = :picture, depth = :depth "
                "WHERE picture IS NOT :picture OR depth IS NOT :depth",
                {"key": frame.key, "picture": frame.picture(), "depth": frame.depth()},
            )

    def keep_receipt(self, key: str, receipt: Receipt) -> None:
        with self.transaction(writing=True) as db:
            _create_tables(db)
            db.execute("INSERT INTO receipts VALUES (?, ?, ?)", (key, *receipt))

    def receipt(self, key: str) -> Receipt | None:
        with self.transaction() as db:
            if _version(db) == 1:
                return None
            row = db.execute("SELECT request, added FROM receipts WHERE key = ?", (key,)).fetchone()
        return row and Receipt(*row)

    def header(self) -> Header:
        with self.transaction() as db:
            version = _version(db)
            if version > VERSION:
                raise InputError(f"the scene is in format {version}, from a later release: upgrade")
            if not version and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise UnknownSceneError  # the empty file that a failed store of format 1 left
            count = "SELECT coalesce(max(number) + 1, 0) FROM frames"
            row = db.execute(f"SELECT name, nonce, ({count}) FROM scene").fetchone()
        if not row:
            raise DamagedSceneError("it has no name")
        return Header(*row)

    def has_grown(self) -> bool:
        """Whether frames were appended after it was stored. Format 1 did not note that."""
        with self.transaction() as db:
            query = "SELECT 1 FROM receipts WHERE added BETWEEN 1 AND ?"
            return _version(db) > 1 and bool(
                db.execute(query, [self.header().frames - 1]).fetchone()
            )

    def digests(self) -> list[bytes]:
        """Of each frame's picture."""
        with self.transaction() as db:
            rows = db.execute("SELECT key FROM frames ORDER BY number").fetchall()
        return [key[:DIGEST_BYTES] for (key,) in rows]

    def nbytes(self) -> int:
        with self.transaction() as db:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return db.execute(query).fetchone()[0]

    def sizes(self) -> list[tuple[int, int]]:
        with self.transaction() as db:
            return db.execute("SELECT DISTINCT width, height FROM frames").fetchall()

    def frames(self, indices: Iterable[int] | None = None) -> dict[int, StoredFrame]:
        """Those frames, or all of them, in order."""
        with self.transaction() as db:
            every = range(self.header().frames)
            wanted = sorted(set(every if indices is None else indices))
            for index in wanted:
                if index not in every:
                    raise IndexError(f"there is no frame {index}: the scene has 0 to {every[-1]}")
            cursor = db.cursor()
            cursor.row_factory = sqlite3.Row  # type: ignore[assignment]
            query = (
                "SELECT * FROM frames JOIN summaries USING (number) "
                "WHERE number IN (SELECT value FROM json_each(?)) ORDER BY number"
            )
            rows = cursor.execute(query, (json.dumps(wanted),)).fetchall()
        if len(rows) != len(wanted):
            raise DamagedSceneError("frames are missing from it")
        return {row["number"]: self._frame(row) for row in rows}

    def _frame(self, row: sqlite3.Row) -> StoredFrame:
        try:
            camera = row["camera"] and Camera(**json.loads(row["camera"]))
        except (ValueError, TypeError):
            raise DamagedSceneError(f"frame {row['number']}'s camera cannot be read") from None
        key = row["key"]
        return StoredFrame(
            source=row["source"],
            time=row["time"],
            size=(row["width"], row["height"]),
            key=key,
            thumbnail=row["look"],
            voxels=row["voxels"],
            camera=camera,
            picture=partial(self._file, row["number"], key, "picture", key[:DIGEST_BYTES]),
            depth=partial(self._file, row["number"], key, "depth", key[DIGEST_BYTES:]),
        )

    def _file(self, index: int, key: bytes, column: str, digest: bytes) -> bytes:
        if not digest:  # the frame has no depth
            return b""
        with self.transaction() as db:
            query = f"SELECT CAST({column} AS BLOB) FROM files WHERE key = ?"
            row = db.execute(query, (key,)).fetchone()
        if not row or blake3(row[0] or b"").digest() != digest:
            raise DamagedSceneError(f"frame {index}'s {column} is not what was stored")
        return row[0]

    def _connect(self) -> sqlite3.Connection:
        """A reader asks to write too, so that it can undo what a crash has left."""
        assert self.path
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        return sqlite3.connect(uri, self._lock_seconds, uri=True)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # none: undecodable text
            if self.path and not self.path.exists():
                raise UnknownSceneError from None
            if code.startswith(_BUSY):
                raise BusyError("another program has locked the scene's file") from None
            if code.startswith(_DAMAGED):
                raise DamagedSceneError(f"{error!s:.100}") from None
            raise OSError(str(error)) from None


def _version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]


def _create_tables(db: sqlite3.Connection) -> None:
    """Those that are missing, which also brings an older format up to date."""
    if _version(db) < VERSION:
        for table in _TABLES:
            db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        db.execute(f"PRAGMA user_version = {VERSION}")
