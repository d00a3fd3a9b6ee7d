"""Which of the detector's objects are the thing, since it finds a piano in any room with a cabinet.

The index's model gives a second opinion on a box alone. It must find the text a better caption
than it finds other things' names.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from merge3d.capture.reader import Reader
from merge3d.capture.stored import StoredFrame
from merge3d.index.objects.joining import Joined
from merge3d.index.objects.names import caption
from merge3d.index.objects.survey import Sighting
from merge3d.index.search import Index
from merge3d.media.decoder import Cancelled
from merge3d.media.images import Decoded

OTHER_THINGS = (
    *("armchair", "bench", "bottle", "ceiling fan", "coffee table", "curtain", "faucet", "jacket"),
    *("laptop", "person", "plate", "shelf", "stairs", "telephone", "toy", "window"),
)
MARGIN = 0.15  # of the box, on each side
LEAST_SIDE, LEAST_ASPECT = 0.12, 0.6  # of a crop: a share of the picture, and of its other side
CONTENDERS, CLOSE = 2, 0.65  # objects that may be the best one, and the share of the top score
FURTHER_OPINIONS = 3  # on other objects. Each costs a pass of the index's model
# A logistic regression on 199 queries about rooms, of which 88 named things that were there.
PER_LOGIT, PER_OPINION, BIAS = 1.2, 1.9, -1.3
# For a further object, what counted best in 58 rooms.
PER_LIKENESS, PER_LEAD, MOST_LEAD, PER_SHORTFALL, FURTHER_BIAS = 3, 0.5, 1.5, 0.3, -1.35
FRAGMENT = 0.8  # what counts against one that is seen once, or is tiny, beside the best one
USUAL_SHORTFALL, SURE = 0.8, 0.35

Opinion = Callable[[Sequence[Sighting]], float]


class Candidate(NamedTuple):
    score: float
    group: Joined
    lead: float  # in logits, of the query over the best other name for it


def confirm(candidates: list[Candidate], opinion: Opinion) -> list[Candidate]:
    """The best object, and the others that are of its kind. `candidates` are by their scores."""
    contenders = [c for c in candidates[:CONTENDERS] if c.score >= CLOSE * candidates[0].score]
    opinions = [opinion(each.group.sightings[:2]) for each in contenders]
    odds = list(map(odds_of_being_there, (each.score for each in contenders), opinions))
    if max(odds, default=0) <= 0:
        return []
    place = odds.index(max(odds))
    best, confirmed, asked = contenders[place], [contenders[place]], 0
    for number, other in enumerate(candidates):
        if other is best:
            continue
        shortfall, chance = USUAL_SHORTFALL, _odds_of_being_another(other, best)
        if number < len(opinions):
            shortfall = opinions[place] - opinions[number]
        elif abs(chance - PER_SHORTFALL * shortfall) < SURE and asked < FURTHER_OPINIONS:
            shortfall, asked = opinions[place] - opinion(other.group.sightings[:1]), asked + 1
        if chance > PER_SHORTFALL * shortfall:
            confirmed.append(other._replace(score=min(other.score, best.score)))
    return confirmed


def odds_of_being_there(score: float, opinion: float) -> float:
    """As a logit."""
    score = min(score, 0.99)
    return PER_LOGIT * math.log(score / (1 - score)) + PER_OPINION * opinion + BIAS


def _odds_of_being_another(other: Candidate, best: Candidate) -> float:
    first, second = (each.group.sightings[0].vector[:-1] for each in (other, best))
    likeness = float(torch.cosine_similarity(first, second, dim=0))
    odds = math.log(other.score / best.score) + PER_LIKENESS * likeness
    if other.group.lifted:
        views = min(len(other.group.frames), 3) / min(len(best.group.frames), 6)
        sizes = [math.hypot(*each.group.shape.size) for each in (other, best)]
        odds -= FRAGMENT * ((views < 0.3) + (sizes[0] < sizes[1] / 4))
    return odds + PER_LEAD * min(other.lead, MOST_LEAD) + FURTHER_BIAS


class SecondOpinion:
    def __init__(self, index: Index, reader: Reader) -> None:
        self._index, self._reader = index, reader

    def warm_up(self) -> Iterator[Tensor]:
        return (self._index.text_vectors([caption(thing)], True) for thing in OTHER_THINGS)

    def __call__(
        self,
        thing: str,
        frames: dict[int, StoredFrame],
        cancelled: Cancelled,
        sightings: Sequence[Sighting],
    ) -> float:
        """How many standard deviations better than other things' names this one fits them."""

        def cut(place: int) -> Image.Image:
            sighting = sightings[place]
            return self._reader.decode(frames[sighting.frame], partial(_crop, sighting), cancelled)

        keys = [frames[each.frame].view_key + each.box.tobytes() for each in sightings]
        crops = self._index.picture_vectors(keys, cut)
        own = crops @ self._index.text_vectors([caption(thing)])[0]
        others = crops @ self._index.text_vectors(list(map(caption, OTHER_THINGS))).T
        return fmean(((own - others.mean(dim=1)) / others.std(dim=1).clamp(min=1e-6)).tolist())


def _crop(sighting: Sighting, seen: Decoded) -> Image.Image:
    size = torch.tensor(seen.image.size)
    low, high = torch.from_numpy(sighting.box).view(2, 2) * size
    sides = ((high - low) * (1 + 2 * MARGIN)).clamp(min=max(2, LEAST_SIDE * size.max()))
    sides = sides.clamp(min=LEAST_ASPECT * sides.max())
    first = ((low + high - sides) / 2).clamp(min=0)
    last = torch.minimum((low + high + sides) / 2, size)
    return seen.image.crop((*first.floor().tolist(), *last.ceil().tolist()))
