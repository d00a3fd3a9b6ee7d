"""The files of a zip or an upload, as a folder. Their names are keys, and never reach the disk."""

import errno
import io
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from merge3d.capture.scratch import Scratch
from merge3d.errors import InputError

Open = Callable[[], IO[bytes]]
ZIP_SUFFIXES = ".zip", ".r3d"
MAX_NAME, MAX_DEPTH = 1024, 16  # characters, and folders
LIST_BYTES = 2**24  # of a zip's list of files, which is enough for 100,000
ALWAYS_UNPACKED, MAX_RATIO = 2**29, 100  # bytes; and beyond them, of its unpacked size to its own
BAG_SUFFIXES = ".bag", ".mcap", ".db3"  # which a file keeps on the disk: readers go by them


class Pack:
    def __init__(self, label: str, files: Iterable[tuple[str, Open]], scratch: Scratch) -> None:
        self.label, self._scratch = label, scratch
        self.files: dict[str, Open] = {}
        self.folders = defaultdict[str, set[str]](set)
        self._unpacked: dict[str, Path] = {}
        for name, opener in files:
            key = _key("/", name)
            if len(key) > MAX_NAME or key.count("/") > MAX_DEPTH:
                raise InputError(f"a file's name in {label} is too long: {name!r:.100}")
            if key in self.files:
                raise InputError(f"{label} has {name!r:.100} twice: send files with their folders")
            if key == "/" or "/." in key or "/__MACOSX/" in key:
                continue
            self.files[key] = opener
            while key != "/":
                self.folders[posixpath.dirname(key)].add(key)
                key = posixpath.dirname(key)

    def unpacked(self, key: str) -> Path:
        if key not in self._unpacked:
            suffix = next((end for end in BAG_SUFFIXES if key.lower().endswith(end)), "")
            with self.files[key]() as content:
                self._unpacked[key] = self._scratch.add(content, suffix)
        return self._unpacked[key]


@dataclass(frozen=True)
class PackedPath:
    """As much of `Path` as the formats use. No name leads out of the pack."""

    pack: Pack
    key: str = "/"

    def __truediv__(self, name: str) -> "PackedPath":
        return PackedPath(self.pack, _key(self.key, name))

    def __str__(self) -> str:
        return self.pack.label + self.key.rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "PackedPath":
        return self / ".."

    def resolve(self) -> "PackedPath":
        return self

    def is_file(self) -> bool:
        return self.key in self.pack.files

    def is_dir(self) -> bool:
        return self.key in self.pack.folders

    def iterdir(self) -> Iterator["PackedPath"]:
        return (PackedPath(self.pack, key) for key in self.pack.folders.get(self.key, ()))

    def open(self, mode: str) -> IO[bytes]:
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        return self.pack.files[self.key]()


FilePath = Path | PackedPath


def on_disk(path: FilePath) -> Path:
    return path.pack.unpacked(path.key) if isinstance(path, PackedPath) else path


def is_zip(path: FilePath) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in ZIP_SUFFIXES or file.read(4) == b"PK\x03\x04"


def open_zip(path: FilePath, scratch: Scratch) -> PackedPath:
    """A file is unpacked only once a format asks for it."""
    file = _ShortReads(path.open("rb"))
    archive = zipfile.ZipFile(file)
    members = [member for member in archive.infolist() if not member.is_dir()]
    for member in members:
        if member.flag_bits & 1:
            raise InputError(f"{path} needs a password: unpack it first")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{path} is not compressed with deflate: unpack it first")
    total = sum(member.file_size for member in members)
    most = min(scratch.most_bytes, max(ALWAYS_UNPACKED, MAX_RATIO * file.seek(0, io.SEEK_END)))
    if total > most:
        raise InputError(f"{path} unpacks to {total >> 20} MB; the limit is {most >> 20} MB")
    files = [(_name(member), partial(archive.open, member)) for member in members]
    return PackedPath(Pack(str(path.name), files, scratch))


class _ShortReads(io.RawIOBase):
    """`zipfile` reads its list of files at once, and keeps 10 bytes for each that it has read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(min(size, LIST_BYTES + 1))
        if len(content) > LIST_BYTES:
            raise InputError("the zip lists too many files")
        return content

    def close(self) -> None:
        self._file.close()
        super().close()


def _name(member: zipfile.ZipInfo) -> str:
    """Apple's and Linux's tools write UTF-8 without the flag that says so."""
    if member.flag_bits & 0x800:
        return member.filename
    return member.filename.encode("cp437").decode(errors="replace")


def _key(folder: str, name: str) -> str:
    joined = posixpath.join(folder, name.replace("\\", "/"))
    return posixpath.normpath("/" + joined.lstrip("/"))
