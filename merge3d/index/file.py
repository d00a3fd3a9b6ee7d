"""A scene's vectors on disk. They can be made again, so nothing here ever fails.

Frame N's record lies at N times the record's size: its picture's digest, its vector and a checksum.
Servers that write at once write the same places. A record that is torn, or is of an earlier scene
of that name, counts as missing. One whose frame has been renumbered is moved.
"""

import os
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from merge3d.capture.stored import DIGEST_BYTES

_NUMBER = struct.Struct("<I")  # the file starts with its records' size, and each ends with its sum


def read_vectors(path: Path | None, digests: Sequence[bytes]) -> list[bytes | None]:
    places: dict[int, bytes] = {}
    vectors: dict[bytes, bytes] = {}
    with suppress(OSError, struct.error, ValueError):
        content = path.read_bytes() if path else b""
        (size,) = _NUMBER.unpack_from(content)
        for index, start in enumerate(range(_NUMBER.size, len(content), max(size, DIGEST_BYTES))):
            record = content[start : start + size]
            digest, vector = record[:DIGEST_BYTES], record[DIGEST_BYTES : -_NUMBER.size]
            if vector and len(record) == size and record == _record(digest, vector):
                places[index], vectors[digest] = digest, vector
    moved = {
        index: (digest, vectors[digest])
        for index, digest in enumerate(digests)
        if digest in vectors and places.get(index) != digest
    }
    if path and moved:
        write_vectors(path, moved)
    return [vectors.get(digest) for digest in digests]


def write_vectors(path: Path, records: dict[int, tuple[bytes, bytes]]) -> None:
    """`records` gives a digest and a vector for each frame's index."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            for index, (digest, vector) in records.items():
                record = _record(digest, vector)
                os.pwrite(file.fileno(), _NUMBER.pack(len(record)), 0)
                os.pwrite(file.fileno(), record, _NUMBER.size + index * len(record))


def _record(digest: bytes, vector: bytes) -> bytes:
    return digest + vector + _NUMBER.pack(zlib.crc32(vector))
