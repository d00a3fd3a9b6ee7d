"""Which frames the detector looks at: each that differs from all the earlier views."""

import math
from typing import NamedTuple

import numpy as np

from merge3d.capture.stored import StoredFrame

FEW = 12  # frames, up to which all are views
APART_METRES, APART_DEGREES = 0.4, 16
APART_SHADES = 14  # the mean difference of two thumbnails, of 255


class Choice(NamedTuple):
    """So far. An append only adds to it."""

    frames: int = 0
    views: tuple[int, ...] = ()
    poses: np.ndarray = np.zeros((0, 2, 3))  # of the views with metres: where, and which way
    looks: np.ndarray = np.zeros((0, 576), np.int16)  # of the others


def extend(choice: Choice, frames: dict[int, StoredFrame]) -> Choice:
    """`frames` are the next ones, in order."""
    views, poses, looks = list(choice.views), choice.poses, choice.looks
    for index, frame in frames.items():
        if frame.voxels and frame.camera:
            ahead, place = np.array(frame.camera.pose)[:3, 2:].T
            is_near = np.linalg.norm(poses[:, 0] - place, axis=1) < APART_METRES
            if (is_near & (poses[:, 1] @ ahead > math.cos(math.radians(APART_DEGREES)))).any():
                continue
            poses = np.concatenate([poses, [[place, ahead]]])
        else:
            look = np.frombuffer(frame.thumbnail, np.uint8).astype(np.int16)
            if (np.abs(looks - look).mean(axis=1) < APART_SHADES).any():
                continue
            looks = np.vstack([looks, look])
        views.append(index)
    return Choice(choice.frames + len(frames), tuple(views), poses, looks)
