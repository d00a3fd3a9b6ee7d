"""Temporary files for what is taken out of a zip, a video or a bag."""

import shutil
import tempfile
import weakref
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO

from merge3d.errors import InputError

CHUNK = 2**20


class Scratch:
    """The files are numbered, and go when nothing refers to this object any more."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._bytes, self._numbers = 0, count()

    def add(self, content: IO[bytes], suffix: str = "") -> Path:
        path = self._folder / f"{next(self._numbers)}{suffix}"
        content.seek(0)
        with path.open("wb") as file:
            while chunk := content.read(CHUNK):
                self._bytes += len(chunk)
                if self._bytes > self.most_bytes:
                    raise InputError(f"the capture unpacks to over {self.most_bytes >> 20} MB")
                file.write(chunk)
        return path

    @cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="merge3d-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)
