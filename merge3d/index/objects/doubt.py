"""Which of the detector's objects are the thing, since it finds a piano in any room with a cabinet.

The index's model gives a second opinion on a box alone: it compares the text, as a caption, with
the best of other things' names.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image

from merge3d.capture.reader import Reader
from merge3d.capture.stored import StoredFrame
from merge3d.index.objects.joining import Joined
from merge3d.index.objects.names import caption
from merge3d.index.objects.survey import Sighting
from merge3d.index.search import Index
from merge3d.media.decoder import Cancelled
from merge3d.media.images import Decoded

MARGIN = 0.15  # of the box, on each side
LEAST_SIDE, LEAST_ASPECT = 0.12, 0.6  # of a crop: a share of the picture, and of its other side
CONTENDERS, CLOSE = 2, 0.65  # objects that may be the best one, and the share of the top score
# If none of those is the thing, so many get a look, down to that share and that lead.
OUTSIDERS, FAR, LEAST_LEAD = 6, 0.25, -1
# A logistic regression on 240 queries about rooms.
PER_LOGIT, PER_OPINION, BIAS = 1.12, 58, 3.3
# For a further object, what counted best in 65 counts.
PER_LIKENESS, PER_LEAD, MOST_LEAD, PER_MODIFIER, FURTHER_BIAS = 3, 0.5, 1.5, 1.5, -1.35
SURE, CLEAR_LEAD = 1.05, 0.35  # with neither these odds nor this lead, it needs an opinion
LEAST_OPINION, FURTHER_OPINIONS = -0.005, 3
FRAGMENT = 1.5  # what counts against one that is seen once, or is tiny, beside the best one

Opinion = Callable[[Sequence[Sighting]], float]


class Candidate(NamedTuple):
    score: float
    group: Joined
    lead: float  # in logits, of the query over the best other name for it
    modifier: float  # in logits, of "red pillow" over "pillow"


def confirm(candidates: list[Candidate], opinion: Opinion) -> list[Candidate]:
    """The best object, and the others that are of its kind. `candidates` are by their scores."""
    best = _best(candidates, opinion)
    if not best:
        return []
    confirmed, asked = [best], 0
    for other in candidates:
        odds = _odds_of_being_another(other, best)
        if other is best or odds <= 0:
            continue
        is_doubtful = odds < SURE and other.lead < CLEAR_LEAD
        if is_doubtful and other.group.lifted:  # many views offer more false ones than one does
            asked += 1
            if asked > FURTHER_OPINIONS or opinion(other.group.sightings[:1]) < LEAST_OPINION:
                continue
        confirmed.append(other._replace(score=min(other.score, best.score)))
    return confirmed


def odds_of_being_there(score: float, opinion: float) -> float:
    """As a logit."""
    score = min(score, 0.99)
    return PER_LOGIT * math.log(score / (1 - score)) + PER_OPINION * opinion + BIAS


def _best(candidates: list[Candidate], opinion: Opinion) -> Candidate | None:
    """Each box that gets an opinion costs a pass of the index's model."""

    def odds(candidate: Candidate, views: int) -> float:
        return odds_of_being_there(candidate.score, opinion(candidate.group.sightings[:views]))

    top = candidates[0].score if candidates else 0
    contenders = [each for each in candidates[:CONTENDERS] if each.score >= CLOSE * top]
    best = max(contenders, key=partial(odds, views=2), default=None)
    if best and odds(best, views=2) > 0:
        return best
    for outsider in candidates[len(contenders) : OUTSIDERS]:
        is_likely = outsider.score >= FAR * top and outsider.lead > LEAST_LEAD
        if is_likely and all(odds(outsider, views) > 0 for views in (1, 2)):
            return outsider
    return None


def _odds_of_being_another(other: Candidate, best: Candidate) -> float:
    first, second = (each.group.sightings[0].vector[:-1] for each in (other, best))
    likeness = float(torch.cosine_similarity(first, second, dim=0))
    odds = min(0, math.log(other.score / best.score)) + PER_LIKENESS * likeness
    odds += PER_LEAD * min(other.lead, MOST_LEAD)
    odds += PER_MODIFIER * min(0, other.modifier - best.modifier)
    if other.group.lifted:
        views = min(len(other.group.frames), 3) / min(len(best.group.frames), 6)
        sizes = [math.hypot(*each.group.shape.size) for each in (other, best)]
        odds -= FRAGMENT * ((views < 0.3) + (sizes[0] < sizes[1] / 4))
    return odds + FURTHER_BIAS


class SecondOpinion:
    def __init__(self, index: Index, reader: Reader) -> None:
        self._index, self._reader = index, reader

    def __call__(
        self,
        thing: str,
        rivals: Sequence[str],
        frames: dict[int, StoredFrame],
        cancelled: Cancelled,
        sightings: Sequence[Sighting],
    ) -> float:
        """By how much, as a cosine, this name fits them better than any of its `rivals`."""

        def cut(place: int) -> Image.Image:
            sighting = sightings[place]
            return self._reader.decode(frames[sighting.frame], partial(_crop, sighting), cancelled)

        keys = [frames[each.frame].view_key + each.box.tobytes() for each in sightings]
        look = self._index.picture_vectors(keys, cut).mean(0)
        fits = self._index.text_vectors([caption(name) for name in (thing, *rivals)]) @ look
        return float(fits[0] - fits[1:].max()) if rivals else 0


def _crop(sighting: Sighting, seen: Decoded) -> Image.Image:
    size = torch.tensor(seen.image.size)
    low, high = torch.from_numpy(sighting.box).view(2, 2) * size
    sides = ((high - low) * (1 + 2 * MARGIN)).clamp(min=max(2, LEAST_SIDE * size.max()))
    sides = sides.clamp(min=LEAST_ASPECT * sides.max())
    first = ((low + high - sides) / 2).clamp(min=0)
    last = torch.minimum((low + high + sides) / 2, size)
    return seen.image.crop((*first.floor().tolist(), *last.ceil().tolist()))
