"""A scene as one SQLite database, in a file or in memory. It holds nothing of any model's."""

import json
import secrets
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from blake3 import blake3

from merge3d.cache import ByteCache
from merge3d.capture.cameras import Camera
from merge3d.capture.check import RECORD, Verdict, check_afresh, compare, judge
from merge3d.capture.database import Database
from merge3d.capture.gravity import UP_FRAMES, up_of
from merge3d.capture.stored import DIGEST_BYTES, StoredFrame, view_key
from merge3d.errors import BusyError, DamagedSceneError, InputError, UnknownSceneError
from merge3d.media.files import evenly_spaced

# Format 1 has the first four tables, and format 2 the fifth. A write adds those that are missing.
VERSION = 3
_TABLES = (
    "scene (name TEXT, nonce TEXT)",
    "frames (number INTEGER PRIMARY KEY, width INT, height INT, source TEXT, time REAL, "
    "camera TEXT, key BLOB)",
    "summaries (number INTEGER PRIMARY KEY, look BLOB, voxels BLOB)",
    "files (key BLOB PRIMARY KEY, picture BLOB, depth BLOB)",
    "receipts (key TEXT PRIMARY KEY, request BLOB, added INT)",
    "depths (number INTEGER PRIMARY KEY, coarse BLOB)",
    "verdict (reason TEXT, strays TEXT, records BLOB)",
)
_EARLIER_VERDICTS: ByteCache[Verdict] = ByteCache(2**22)  # of scenes whose format keeps none


class Header(NamedTuple):
    name: str | None
    nonce: str  # tells a scene from an earlier one of its name, and from itself before an edit
    frames: int


class Receipt(NamedTuple):
    """What a write did."""

    request: bytes  # a digest of what was sent
    added: int  # frames


class Archive(Database):
    """The file must exist, and is empty until `create`.

    One object serves one request. The scene may grow meanwhile, but if its frames are renumbered
    or moved, later calls raise `BusyError`.
    """

    _nonce: str | None = None

    def fresh(self) -> Self:
        """The same scene, for another request."""
        other = copy(self)
        other._nonce = None
        return other

    def create(self, name: str | None) -> None:
        with self.transaction(writing=True) as db:
            _create_tables(db)
            db.execute("INSERT INTO scene VALUES (?, ?)", (name, secrets.token_hex(16)))

    def append(self, frames: Sequence[StoredFrame], check_size: Callable[[int], None]) -> None:
        """`check_size` gets the archive's bytes after each frame, and raises to refuse them."""
        with self.transaction(writing=True) as db:
            start = self.header().frames
            _create_tables(db)
            for number, frame in enumerate(frames, start):
                _insert(db, number, frame)
                self.keep_files(frame)
                check_size(self.nbytes())
            self._check(start)

    def rewrite(self, frames: Sequence[StoredFrame]) -> None:
        """Keep only these of its own frames, with the cameras that they now have."""
        with self.transaction(writing=True) as db:
            _create_tables(db)
            db.execute("PRAGMA secure_delete = ON")
            for table in "frames", "summaries", "depths", "verdict":
                db.execute(f"DELETE FROM {table}")
            for number, frame in enumerate(frames):
                _insert(db, number, frame)
            db.execute("DELETE FROM files WHERE key NOT IN (SELECT key FROM frames)")
            self._nonce = secrets.token_hex(16)
            db.execute("UPDATE scene SET nonce = ?", (self._nonce,))
            self._check(0)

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
        header = Header(*row)
        self._nonce = self._nonce or header.nonce
        if header.nonce != self._nonce:
            raise BusyError("the scene's frames or cameras were changed during this request")
        return header

    def revision(self) -> tuple[str, int]:
        """A name that lasts while the scene only grows, and its frames so far."""
        header = self.header()
        return header.nonce, header.frames

    def verdict(self) -> Verdict:
        """Whether the scene has metres."""
        with self.transaction() as db:
            header = self.header()
            row = _version(db) > 2 and db.execute("SELECT reason, strays FROM verdict").fetchone()
            if row:
                return Verdict(row[0], frozenset(json.loads(row[1])))
            verdict = _EARLIER_VERDICTS.get(header)
            if verdict is None:
                verdict = check_afresh(header.frames, self._measured)
                _EARLIER_VERDICTS.put(header, verdict, 2048 + 64 * len(verdict.strays))
            return verdict

    def up(self) -> list[float] | None:
        """The direction away from the ground, in the world's axes."""
        with self.transaction():
            some = self._measured(evenly_spaced(range(self.header().frames), UP_FRAMES))
            verdict = self.verdict()
        return up_of([verdict.apply(index, frame) for index, frame in some.items()])

    def has_grown(self) -> bool:
        """Whether frames were appended after it was stored. Format 1 did not note that."""
        with self.transaction() as db:
            query = "SELECT 1 FROM receipts WHERE added BETWEEN 1 AND ?"
            return _version(db) > 1 and bool(
                db.execute(query, [self.header().frames - 1]).fetchone()
            )

    def digests(self) -> list[bytes]:
        """Each frame's `view_key`."""
        with self.transaction() as db:
            self.header()
            query = "SELECT key, json_extract(camera, '$.turn') FROM frames ORDER BY number"
            rows = db.execute(query).fetchall()
        return [view_key(key, turn or 1) for key, turn in rows]

    def sizes(self) -> list[tuple[int, int]]:
        with self.transaction() as db:
            return db.execute("SELECT DISTINCT width, height FROM frames").fetchall()

    def frames(self, indices: Iterable[int] | None = None) -> dict[int, StoredFrame]:
        """Those frames, or all of them, in order, and with no metres where the check says so."""
        with self.transaction():
            frames = self.unchecked_frames(indices)
            if not any(frame.voxels for frame in frames.values()):
                return frames
            verdict = self.verdict()
        return {index: verdict.apply(index, frame) for index, frame in frames.items()}

    def unchecked_frames(self, indices: Iterable[int] | None = None) -> dict[int, StoredFrame]:
        with self.transaction() as db:
            every = range(self.header().frames)
            wanted = sorted(set(every if indices is None else map(int, indices)))
            for index in wanted:
                if index not in every:
                    raise IndexError(f"there is no frame {index}: the scene has 0 to {every[-1]}")
            cursor = db.cursor()
            cursor.row_factory = sqlite3.Row  # type: ignore[assignment]
            depths = "LEFT JOIN depths USING (number)" if _version(db) > 2 else ""
            query = (
                f"SELECT * FROM frames JOIN summaries USING (number) {depths} "
                "WHERE number IN (SELECT value FROM json_each(?)) ORDER BY number"
            )
            rows = cursor.execute(query, (json.dumps(wanted),)).fetchall()
        if len(rows) != len(wanted):
            raise DamagedSceneError("frames are missing from it")
        return {row["number"]: self._frame(row) for row in rows}

    def _check(self, start: int) -> None:
        """Compare the frames from `start` on with the earlier ones, and keep the verdict."""
        with self.transaction(writing=True) as db:
            row = db.execute("SELECT records FROM verdict").fetchone()
            count = self.header().frames
            if not row:
                start = 0
                unsummarised = "SELECT number FROM frames EXCEPT SELECT number FROM depths"
                for (number,) in db.execute(unsummarised).fetchall():  # an earlier format's
                    coarse = self._measured([number])[number].coarse
                    db.execute("INSERT INTO depths VALUES (?, ?)", (number, coarse))
            records = np.frombuffer(row[0] if row else b"", RECORD)
            records = compare(records, range(start, count), self.unchecked_frames)
            reason, strays = judge(records, count, self.unchecked_frames)
            db.execute("DELETE FROM verdict")
            row = reason, json.dumps(sorted(strays)), records.tobytes()
            db.execute("INSERT INTO verdict VALUES (?, ?, ?)", row)

    def _measured(self, indices: Iterable[int]) -> dict[int, StoredFrame]:
        """With the coarse depth that earlier formats lack."""
        frames = self.unchecked_frames(indices)
        for index, frame in frames.items():
            if frame.voxels and not frame.coarse:
                with suppress(DamagedSceneError):  # it is reported when the frame is used
                    frames[index] = replace(frame, coarse=frame.read_depth().coarse().tobytes())
        return frames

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
            coarse=dict(row).get("coarse") or b"",
        )

    def _file(self, index: int, key: bytes, column: str, digest: bytes) -> bytes:
        if not digest:  # the frame has no depth
            return b""
        with self.transaction() as db:
            query = f"SELECT CAST({column} AS BLOB) FROM files WHERE key = ?"
            row = db.execute(query, (key,)).fetchone()
            if not row:
                self.header()  # which raises if frames were removed meanwhile
        if not row or blake3(row[0] or b"").digest() != digest:
            raise DamagedSceneError(f"frame {index}'s {column} is not what was stored")
        return row[0]


def _insert(db: sqlite3.Connection, number: int, frame: StoredFrame) -> None:
    camera = frame.camera and json.dumps(frame.camera._asdict())
    facts = number, *frame.size, frame.source, frame.time, camera, frame.key
    db.execute("INSERT INTO frames VALUES (?, ?, ?, ?, ?, ?, ?)", facts)
    db.execute("INSERT INTO summaries VALUES (?, ?, ?)", (number, frame.thumbnail, frame.voxels))
    if frame.coarse or not frame.voxels:
        db.execute("INSERT INTO depths VALUES (?, ?)", (number, frame.coarse))


def _version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]


def _create_tables(db: sqlite3.Connection) -> None:
    """Those that are missing, which also brings an older format up to date."""
    if _version(db) < VERSION:
        for table in _TABLES:
            db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        db.execute(f"PRAGMA user_version = {VERSION}")
