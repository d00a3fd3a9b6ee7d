"""One SQLite database, in a file or in memory, whose faults become errors that users can read."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from merge3d.errors import BusyError, DamagedSceneError, UnknownSceneError

LOCK_SECONDS = 30  # another process may be writing a whole capture
_BUSY = "SQLITE_BUSY", "SQLITE_PROTOCOL"
_DAMAGED = "SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"  # the last: a table is missing


class Database:
    """A file is open only during a transaction."""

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

    def nbytes(self) -> int:
        """Without the room that removed frames have left, which the next ones take."""
        with self.transaction() as db:
            pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
            query = f"SELECT (page_count - freelist_count) * page_size FROM {pragmas}"
            return db.execute(query).fetchone()[0]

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
