"""95% intervals for marks that come in groups: questions about one scene go wrong together."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

Z = 1.96


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def share(marks: Sequence[bool], scenes: Sequence[str]) -> Interval:
    """Wilson's."""
    value, count = fmean(marks), len(marks) / _inflation(marks, scenes)
    centre = (value * count + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(value * (1 - value) * count + Z**2 / 4) / (count + Z**2)
    return Interval(value, max(0, centre - half), min(1, centre + half))


def difference(marks: Sequence[bool], baseline: Sequence[bool], scenes: Sequence[str]) -> Interval:
    """Agresti and Min's, for the same questions."""
    changes = [ours - theirs for ours, theirs in zip(marks, baseline, strict=True)]
    count, net = len(changes) + 2, sum(changes)
    variance = sum(map(abs, changes)) + 1 - net**2 / count
    half = Z * math.sqrt(variance * _inflation(changes, scenes)) / count
    return Interval(fmean(changes), max(-1, net / count - half), min(1, net / count + half))


def fewest_questions(margin: float) -> int:
    """With fewer, a setting that spoils this share of all answers could well spoil none of them."""
    return math.ceil(math.log(0.025) / math.log(1 - margin))


def _inflation(values: Sequence[float], scenes: Sequence[str]) -> float:
    """How much more the mean varies than it would if the questions were independent."""
    mean, sums = fmean(values), defaultdict[str, float](float)
    for value, scene in zip(values, scenes, strict=True):
        sums[scene] += value - mean
    if len(sums) < 2 or not (alone := sum((value - mean) ** 2 for value in values)):
        return 1
    return max(1, sum(total**2 for total in sums.values()) / alone * len(sums) / (len(sums) - 1))
