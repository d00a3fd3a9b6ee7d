"""Files to shots, and shots to frames at a model's size."""

import io
import math
import threading
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, TypeVar

import numpy as np

from merge3d.capture.cameras import Camera, label
from merge3d.capture.depth import Depth, open_depth
from merge3d.capture.keyframes import choose, look_of, shown_count, voxels_of
from merge3d.capture.shot import DIGEST_BYTES, Shot
from merge3d.errors import InputError
from merge3d.media.images import Decoded, Make
from merge3d.media.reader import File, Measured, Reader, digest
from merge3d.scene import Frame

T = TypeVar("T")
# A kept picture is read whole. Beside its pixels it may hold much else, such as a short clip.
PIXEL_BYTES, OTHER_BYTES = 16, 2**26
Ranges = Sequence[tuple[IO[bytes], Camera] | None]


def read_shown(
    reader: Reader,
    files: Sequence[File],
    ranges: Ranges,
    keyframes: int | None,
    thinned: bool,
    cancelled: threading.Event | None = None,
) -> tuple[list[int], dict[int, Frame]]:
    """How many frames each file holds, and those that the model sees, by their index among all."""
    if not thinned:
        whole = reader.read(files, cancelled)
        return list(map(len, whole)), dict(enumerate(chain(*whole)))
    parts = take_shots(reader, files, ranges, cancelled, shown=not keyframes)
    shots = list(chain(*parts))
    chosen = choose(shots, shown_count(len(shots), keyframes, reader.limits.max_frames))
    frames = frames_of(reader, [shots[index] for index in chosen], cancelled)
    return list(map(len, parts)), dict(zip(chosen, frames, strict=True))


def take_shots(
    reader: Reader,
    files: Sequence[File],
    ranges: Ranges = (),
    cancelled: threading.Event | None = None,
    shown: bool = True,
) -> list[list[Shot]]:
    """Decode and check each file, with its depth image and camera in `ranges`.

    If they will all be `shown` where they fit, they are brought to the model's size on the way.
    """
    items = reader.measure(files, cancelled)
    small = shown and sum(map(len, items)) <= reader.limits.max_frames

    def take(index: int) -> list[Shot]:
        file, item = files[index], items[index]
        make = partial(_shot, reader, file, item, small)
        shots = reader.decode(item, make, cancelled)
        if not (found := ranges[index] if ranges else None):
            return shots
        try:
            if len(shots) > 1:
                raise InputError("depth goes with images, not with a video")
            return [_with_depth(shots[0], *found, item.media.turn)]
        except Exception as error:  # decoders raise almost anything for a damaged file
            name = label(index, [file.name for file in files])
            raise InputError(f"the depth of {name} cannot be read: {error}") from None

    return reader.map(take, range(len(files)))


def frames_of(
    reader: Reader, shots: Sequence[Shot], cancelled: threading.Event | None = None
) -> list[Frame]:
    """At the model's size, each with its place in the world."""

    def frame(shot: Shot) -> Frame:
        if not (known := reader.cache.get(key := (shot.key[:DIGEST_BYTES], False))):
            resize = reader.layout.prepare
            known = [decode_shot(reader, shot, lambda x: resize(x.image, shot.size), cancelled)]
            reader.remember(key, known)
        placed = copy(known[0])
        placed.time, place = shot.time, (shot.key, repr(shot.camera))
        if shot.voxels and (cloud := reader.clouds.get(place)) is not None:
            placed.cloud = cloud
        elif shot.voxels:
            placed.cloud = shot.measured().cloud()
            reader.clouds.put(place, placed.cloud, placed.cloud.nbytes)
        return placed

    return reader.map(frame, shots)


def decode_shot(
    reader: Reader, shot: Shot, make: Make[T], cancelled: threading.Event | None = None
) -> T:
    (item,) = reader.measure([File(io.BytesIO(shot.picture()), shot.source)], cancelled)
    return reader.decode(item, make, cancelled)[0]


def _shot(reader: Reader, file: File, item: Measured, prepared: bool, seen: Decoded) -> Shot:
    content, key = file.content, item.key[0]
    if seen.time is not None:  # losslessly, so that a stored video is answered as a sent one
        seen.image.save(content := io.BytesIO(), "PNG", compress_level=1)
        key = digest(content)
    elif content.seek(0, io.SEEK_END) > PIXEL_BYTES * math.prod(seen.size) + OTHER_BYTES:
        raise InputError("its file is too large for a picture of {}x{}".format(*seen.size))
    if prepared and reader.cache.get((key, False)) is None:
        reader.remember((key, False), [reader.layout.prepare(seen.image, seen.size)])
    look = look_of(seen.image)
    return Shot(file.name, seen.time, seen.size, key, look, b"", None, partial(_content, content))


def _with_depth(shot: Shot, file: IO[bytes], camera: Camera, turn: int) -> Shot:
    """Depth and intrinsics go with a photo's stored pixels, unless the depth has been turned."""
    width, height = open_depth(file).size
    upright = turn > 4 and (width - height) * np.subtract(*shot.size) > 0
    camera = camera._replace(turn=1 if upright else turn)
    depth = Depth.read(_content(file), camera, shot.size)
    stretch = np.log(width / height * depth.size[1] / depth.size[0])
    if abs(stretch) > np.log(1.5) and not np.isnan(depth.metres).all():
        raise InputError(f"at {width}x{height}, it cannot cover the same view as the frame")
    voxels = voxels_of(depth.cloud()) if camera.pose else b""
    key = shot.key + digest(file)
    return replace(shot, key=key, voxels=voxels, camera=camera, depth=partial(_content, file))


def _content(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()
