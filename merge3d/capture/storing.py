"""A frame as it was sent and decoded, to the frame as it is stored."""

import errno
import io
import math
import os
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from blake3 import blake3

from merge3d.capture.cameras import Camera
from merge3d.capture.depth import Depth
from merge3d.capture.depth_files import open_depth
from merge3d.capture.keyframes import thumbnail_of, voxels_of
from merge3d.capture.sent import JPEG_QUALITY, SentFile
from merge3d.capture.stored import Load, StoredFrame
from merge3d.errors import InputError
from merge3d.media.images import Decoded

# A stored picture is read whole. Beside its pixels it may hold much else, such as a short clip.
PIXEL_BYTES, OTHER_BYTES = 16, 2**26


class Spool:
    """A long video's pictures, in a temporary file that lasts as long as any of them is used."""

    def __init__(self) -> None:
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        self.nbytes = 0

    def add(self, content: bytes) -> Load:
        start, length = self.nbytes, len(content)
        self.nbytes += self._file.write(content)
        if self.nbytes - start < length:
            raise OSError(errno.ENOSPC, "the temporary folder is full")
        return lambda: os.pread(self._file.fileno(), length, start)


def stored_frame(
    file: SentFile[IO[bytes]], key: bytes, seen: Decoded, spool: Spool | None
) -> StoredFrame:
    """`key` is the digest of the file. A long video's many frames go to a `spool`, as JPEGs."""
    time = file.time
    picture: Load = partial(_content, file.picture)
    if seen.time is not None:
        encoded = io.BytesIO()
        if spool:
            seen.image.save(encoded, "JPEG", quality=JPEG_QUALITY, icc_profile=None)
        else:  # losslessly, so that a stored video is answered as a sent one
            seen.image.save(encoded, "PNG", compress_level=1)
        time, key = seen.time, digest(encoded)
        picture = spool.add(encoded.getvalue()) if spool else encoded.getvalue
    elif file.picture.seek(0, io.SEEK_END) > PIXEL_BYTES * math.prod(seen.size) + OTHER_BYTES:
        raise InputError("its file is too large for a picture of {}x{}".format(*seen.size))
    thumbnail = thumbnail_of(seen.image)
    return StoredFrame(file.name, time, seen.size, key, thumbnail, b"", None, picture)


def with_depth(frame: StoredFrame, file: IO[bytes], by_gravity: bool) -> StoredFrame:
    """Depth and intrinsics go with a photo's stored pixels, unless the depth has been turned.

    It cannot have been if the frame is turned `by_gravity`, which its pose has shown.
    """
    assert frame.camera
    camera, (width, height) = frame.camera, open_depth(file).size
    if camera.turn > 4 and not by_gravity and (width - height) * np.subtract(*frame.size) > 0:
        camera = camera._replace(turn=1)
    depth = Depth.read(_content(file), camera, frame.size)
    stretch = np.log(width / height * depth.size[1] / depth.size[0])
    is_own_view = camera.depth_camera or camera.no_metres or np.isnan(depth.metres).all()
    if abs(stretch) > np.log(1.5) and not is_own_view:
        raise InputError(f"at {width}x{height}, it cannot cover the same view as the frame")
    key = frame.key + digest(file)
    frame = replace(frame, key=key, camera=camera, depth=partial(_content, file))
    return _summarised(frame, depth)


def with_camera(frame: StoredFrame, camera: Camera) -> StoredFrame:
    """A stored frame that has been placed anew."""
    frame = replace(frame, camera=camera, voxels=b"", coarse=b"", fault=None)
    if not frame.has_depth:
        return frame
    return _summarised(frame, Depth.read(frame.depth(), camera, frame.size))


def _summarised(frame: StoredFrame, depth: Depth) -> StoredFrame:
    if not depth.camera.pose or depth.camera.no_metres:
        return frame
    voxels = voxels_of(depth.cloud())
    return replace(frame, voxels=voxels, coarse=depth.coarse().tobytes() if voxels else b"")


def digest(file: IO[bytes]) -> bytes:
    file.seek(0)
    hasher = blake3()
    while chunk := file.read(2**20):
        hasher.update(chunk)
    return hasher.digest()


def _content(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()
