"""The frames that each turn of a conversation brings, beyond the overview."""

import math
from collections.abc import Sequence
from itertools import chain, cycle, islice

import numpy as np
import torch
from torch import Tensor

from merge3d.capture.sequence import FrameSequence
from merge3d.capture.stored import StoredFrame
from merge3d.index.queries import queries_of
from merge3d.index.search import Index
from merge3d.media.decoder import Cancelled

HISTORY = 16  # frames that a conversation's turns may have chosen in all
CANDIDATES = 64  # of the best frames for a text, how many are considered
# Two frames are one view within these.
NEAR_METRES, NEAR_DEGREES, NEAR_SECONDS, NEAR_COSINE = 0.3, 15, 0.75, 0.97


def focus_frames(
    index: Index | None,
    turns: Sequence[str],
    cancelled: Cancelled,
    frames: FrameSequence,
    count: int,
    room: int,
) -> list[list[int]]:
    """For each turn, `count` frames with the best one last. All together are at most `room`.

    When the room is full, the earlier turns lose theirs all at once. Were they to go one by one,
    every turn would change the prompt's start, which the engine would have to read again.
    """
    queries = queries_of(turns)
    asking = [number for number, query in enumerate(queries) if query.whole]
    chosen: list[list[int]] = [[] for _ in turns]
    if not (asking and count and index):
        return chosen
    window = max(1, min(room, HISTORY) // count)
    vectors = index.frame_vectors(frames, cancelled)
    for number in asking[(len(asking) - 1) // window * window :]:
        searches = queries[number].searches
        texts = index.text_vectors(list(chain(*searches))).split(list(map(len, searches)))
        scores = torch.stack([own.sum(0) for own in texts]) @ vectors.T
        chosen[number] = _pick(scores, vectors, frames, count)[::-1]
    return chosen


def _pick(scores: Tensor, vectors: Tensor, frames: FrameSequence, count: int) -> list[int]:
    """The searches take turns. Each takes its best frame that is no view of one already taken."""
    rankings = scores.argsort(descending=True, stable=True)[:, :CANDIDATES].tolist()
    stored = frames.get({index for ranking in rankings for index in ranking})

    def is_new(index: int) -> bool:
        return not any(
            _is_one_view(stored[index], stored[other], float(vectors[index] @ vectors[other]))
            for other in picked
        )

    picked: list[int] = []
    if 1 < len(rankings) - 1 == count:  # there is just room for each thing that is named
        rankings = rankings[1:]
    for ranking in islice(cycle(rankings), count):
        left = [index for index in ranking if index not in picked]
        if left:
            picked.append(next(filter(is_new, left), left[0]))
    return picked


def _is_one_view(a: StoredFrame, b: StoredFrame, cosine: float) -> bool:
    if cosine > NEAR_COSINE:
        return True
    is_doubtful = a.no_metres or b.no_metres
    if a.camera and a.camera.pose and b.camera and b.camera.pose and not is_doubtful:
        first, second = np.array(a.camera.pose), np.array(b.camera.pose)
        apart = math.dist(first[:3, 3], second[:3, 3])
        aligned = first[:3, 2] @ second[:3, 2] > math.cos(math.radians(NEAR_DEGREES))
        return apart < NEAR_METRES and bool(aligned)
    return a.time is not None and b.time is not None and abs(a.time - b.time) < NEAR_SECONDS
