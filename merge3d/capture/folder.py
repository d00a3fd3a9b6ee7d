"""The folder of named scenes, which any number of servers can share.

    ID/NONCE.sqlite     a scene
    ID.sqlite           a scene that an earlier release stored
    .NONCE.new/         a scene that is being stored
    .index/ID.KIND      what can be made again from a scene

No file's path is ever used twice. SQLite finds a journal by its database's path, so a connection
to a deleted scene would otherwise undo, or remove, the journal of the next scene of that name.
"""

import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from merge3d.capture.archive import Archive
from merge3d.errors import ConflictError, DamagedSceneError, UnknownSceneError

ID = re.compile("[0-9a-f]{32}")
DISK_SHARE = 0.9  # the default quota, of the room that other files leave on the disk


class SceneFolder:
    def __init__(self, path: Path, quota_bytes: int | None = None) -> None:
        self.path = path
        self._quota = quota_bytes

    def ids(self) -> list[str]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        stems = {name.removesuffix(".sqlite") for name in names}
        return sorted(filter(ID.fullmatch, stems))

    def find(self, scene_id: str) -> Path:
        files = self._files(scene_id)
        if not files:
            raise UnknownSceneError
        return files[0]

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        """An empty file, which is removed at the end unless it has been published."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.sweep()
        nonce = secrets.token_hex(16)
        file = self.path / f".{nonce}.new" / f"{nonce}.sqlite"
        with self._lock(fcntl.LOCK_SH):
            try:
                file.parent.mkdir()
                file.touch()
                yield file
            finally:
                shutil.rmtree(file.parent, ignore_errors=True)

    def publish(self, file: Path, scene_id: str) -> None:
        """Make a new file the scene, in one step. Of two servers that try, one succeeds."""
        self.check_free(scene_id)
        try:
            file.parent.rename(self.path / scene_id)  # fails where that folder holds anything
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise _taken() from None
            raise
        _flush(self.path)

    def check_free(self, scene_id: str) -> None:
        """Raise `ConflictError` if the scene exists. A file that is no scene is set aside."""
        for file in self._files(scene_id):
            try:
                Archive(file).header()
            except UnknownSceneError:
                _remove(file)
            except DamagedSceneError:
                aside = self.path / f"{scene_id}.{secrets.token_hex(4)}.damaged"
                with suppress(FileNotFoundError):
                    file.rename(aside)
                    logging.warning("merge3d: a damaged scene was moved to %s", aside)
            else:
                raise _taken()
        for journal in (self.path / scene_id).glob("*.sqlite-journal"):
            if not journal.with_suffix(".sqlite").exists():  # a crash came between the two removals
                journal.unlink(missing_ok=True)

    def delete(self, scene_id: str) -> None:
        """Whatever state its file is in, and without waiting for those who use it."""
        removed = [_remove(file) for file in self._files(scene_id)]
        if not any(removed):
            raise UnknownSceneError
        for derived in self.path.glob(f".index/{scene_id}.*"):
            derived.unlink(missing_ok=True)
        home = self.path / scene_id
        try:
            home.rmdir()
        except OSError:  # it has gone, or holds the next scene of that name already
            with suppress(FileNotFoundError):
                _flush(home)
        _flush(self.path)

    def derived_file(self, file: Path, kind: str) -> Path:
        """It goes when the scene in this file is deleted."""
        scene_id = file.relative_to(self.path).parts[0].removesuffix(".sqlite")
        return self.path / ".index" / f"{scene_id}.{kind}"

    def room_for(self, file: Path) -> int:
        """The bytes that this file may have, within the quota."""
        own, others = 0, 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with suppress(FileNotFoundError):
                    size = os.stat(f"{folder}/{name}").st_size
                    own += size * (name == file.name)
                    others += size * (not name.startswith(file.name))
        if self._quota is not None:
            return self._quota - others
        free = shutil.disk_usage(self.path).free
        return int(DISK_SHARE * (own + others + free)) - others

    def sweep(self) -> None:
        """Remove what killed servers left half stored, if no server is storing now."""
        with suppress(OSError), self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for abandoned in self.path.glob(".*.new"):
                shutil.rmtree(abandoned)

    @contextmanager
    def _lock(self, mode: int) -> Iterator[None]:
        with (self.path / ".lock").open("a+b") as file:
            fcntl.flock(file, mode)
            yield

    def _files(self, scene_id: str) -> list[Path]:
        """One at most, unless files have been copied in by hand."""
        home = self.path / scene_id
        names = []
        with suppress(FileNotFoundError, NotADirectoryError):
            names = sorted(os.listdir(home))
        files = [home / name for name in names if name.endswith(".sqlite")]
        earlier = self.path / f"{scene_id}.sqlite"
        return [*files, earlier] if earlier.exists() else files


def _taken() -> ConflictError:
    return ConflictError("a scene of that name exists: append to it, or delete it")


def _remove(file: Path) -> bool:
    """The database goes first: without its journal, it could be read in the middle of a write."""
    try:
        file.unlink()
    except FileNotFoundError:
        return False
    Path(f"{file}-journal").unlink(missing_ok=True)
    return True


def _flush(folder: Path) -> None:
    """Make its list of files survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
