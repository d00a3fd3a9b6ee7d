"""A prompt's encoded frames as segments, in the order in which the prompt shows them."""

from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from merge3d.options import Options
from merge3d.prompt import Prompt, Segment
from merge3d.scene import Scene
from merge3d_server.encoding.pool import merge_key


@dataclass(frozen=True)
class Group:
    """Frames that were encoded in one job."""

    scene: Scene
    options: Options
    kept: Tensor  # [K]: the tokens that stay
    rows: Tensor  # [K, D]


class _Frame(NamedTuple):
    group: int
    key: str
    alone: bool  # whether its rows depend on no other frame
    tokens: int  # before merging
    kept: Tensor  # those that stay, counted from its own first
    rows: range  # in its group's


def assemble(
    whole: Prompt, groups: list[Group], order: list[int], joint: bool
) -> tuple[Prompt, list[Segment]]:
    """The merged prompt. `order` gives the number of each of its frames, through the groups.

    On a `joint` model, every token depends on all the frames.
    """
    every = [frame for pair in enumerate(groups) for frame in _frames(*pair, joint)]
    frames = [every[number] for number in order]
    starts = accumulate((frame.tokens for frame in frames), initial=0)
    kept = torch.cat([start + frame.kept for frame, start in zip(frames, starts, strict=False)])

    # Frames that depend on each other are one segment, with any others that lie between them.
    last_of_group = {frame.group: place for place, frame in enumerate(frames)}
    parts, start = [], 0
    while start < len(frames):
        stop = start + 1 if frames[start].alone else last_of_group[frames[start].group] + 1
        own = frames[start:stop]
        key = " ".join(key for key, _ in groupby(frame.key for frame in own))
        parts.append((sum(frame.tokens for frame in own), key, _rows(own, groups)))
        start = stop
    return whole.keep(kept), whole.segments(kept, parts)


def _frames(number: int, group: Group, joint: bool) -> list[_Frame]:
    scene, options = group.scene, group.options
    alone = not joint and options.retention == options.encoder_retention == 1
    keys = scene.digests if alone else [merge_key(scene, options)] * len(scene.digests)
    starts = [0, *accumulate(rows * columns for rows, columns in scene.grids)]
    firsts = torch.searchsorted(group.kept, torch.tensor(starts)).tolist()
    frames = []
    for index, key in enumerate(keys):
        rows = range(firsts[index], firsts[index + 1])
        kept = group.kept[rows.start : rows.stop] - starts[index]
        frames.append(_Frame(number, key, alone, starts[index + 1] - starts[index], kept, rows))
    return frames


def _rows(frames: list[_Frame], groups: list[Group]) -> Tensor:
    """Where they lie together already, they are not copied."""
    first, last = frames[0], frames[-1]
    if all(
        after.group == before.group and after.rows.start == before.rows.stop
        for before, after in pairwise(frames)
    ):
        return groups[first.group].rows[first.rows.start : last.rows.stop]
    return torch.cat([groups[f.group].rows[f.rows.start : f.rows.stop] for f in frames])
