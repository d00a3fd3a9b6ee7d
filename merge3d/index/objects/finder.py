"""The objects that a text names, in a stored scene or in frames that came with a request."""

import re
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive
from merge3d.capture.depth import Depth
from merge3d.capture.reader import Reader
from merge3d.capture.sequence import FrameList
from merge3d.capture.surfaces import level_axes
from merge3d.errors import InputError, NotFoundError
from merge3d.index.objects import views
from merge3d.index.objects.detector import BOXES
from merge3d.index.objects.doubt import (
    Candidate,
    Opinion,
    SecondOpinion,
    confirm,
    odds_of_being_there,
)
from merge3d.index.objects.joining import Joined, join_by_looks, join_in_world
from merge3d.index.objects.names import caption, head_of, label_of, read_vocabulary, singular
from merge3d.index.objects.survey import Survey
from merge3d.index.objects.thing import Thing
from merge3d.index.search import Index, stacked
from merge3d.media.decoder import Cancelled, check_cancelled

Place = Archive | FrameList
ID = re.compile(r"(.+)@[0-9a-f]{8}\.\d+")
BEST_VIEWS = 3  # that give an object its score
SYNONYM = 0.85  # the cosine from which on a word of the list means the same as the query
LISTED, SURE = 0.15, 2.5  # for an inventory: a word's best score anywhere, and an object's odds
WORDS_A_STEP = 4
CACHE_BYTES = 2**29


class Distance(NamedTuple):
    metres: float
    first: Thing
    second: Thing


class Finder:
    """`boxes` is an index on the detector, whose boxes are shares of a square if it `pads`."""

    def __init__(
        self, boxes: Index, pads: bool, index: Index, reader: Reader, vocabulary: Sequence[str]
    ) -> None:
        self._boxes, self._pads, self._index = boxes, pads, index
        self._listed = len(vocabulary)
        # What a box may show instead. The inventory's names come first.
        self._names = list(dict.fromkeys([*vocabulary, *read_vocabulary()]))
        self._opinion = SecondOpinion(index, reader)
        self._choices: ByteCache[views.Choice] = ByteCache(CACHE_BYTES // 16)
        self._surveys: ByteCache[Survey] = ByteCache(CACHE_BYTES)
        self._depths: ByteCache[Depth] = ByteCache(CACHE_BYTES // 4)
        self._found: ByteCache[list[Thing]] = ByteCache(CACHE_BYTES // 8)

    def fill(self, scene: Place) -> Iterator[object]:
        """Do what any query would, in short steps and behind waiting requests."""
        for start in range(0, len(self._names), WORDS_A_STEP):
            captions = [caption(name) for name in self._names[start : start + WORDS_A_STEP]]
            yield self._boxes.text_vectors(captions, background=True)
            yield self._index.text_vectors(captions, background=True)
        yield from self._boxes.fill(scene, True, indices=self.views(scene))

    def progress(self, scene: Place) -> tuple[int, int]:
        """How many views the detector has described, and how many there are."""
        chosen = self.views(scene)
        if self._surveys.get(scene.revision()):
            return len(chosen), len(chosen)
        contents = next(self._boxes.fill(scene, True, indices=chosen))
        return len(chosen) - contents.count(None), len(chosen)

    def views(self, scene: Place) -> list[int]:
        name, count = scene.revision()
        if count <= views.FEW:
            return list(range(count))
        key = name, scene.verdict()
        choice = self._choices.get(key)
        if not choice or choice.frames > count:
            choice = views.Choice()
        choice = views.extend(choice, scene.frames(range(choice.frames, count)))
        self._choices.put(key, choice, 1024 + choice.poses.nbytes + choice.looks.nbytes)
        return list(choice.views)

    def find(self, scene: Place, text: str, cancelled: Cancelled = None) -> list[Thing]:
        """Best first. There are none if the scene does not show it."""
        if not (label := singular(label_of(text))):
            raise InputError("the query is empty")
        check_cancelled(cancelled)
        key = scene.revision(), label
        things = self._found.get(key)
        if things is None:
            survey = self._survey(scene, cancelled)
            opinion = self._opinion_on(label, survey, cancelled)
            tries = (confirm(candidates, opinion) for candidates in self._candidates(survey, label))
            confirmed = next(filter(None, tries), [])
            things = [Thing.of(label, each.score, each.group, survey.frames) for each in confirmed]
            self._remember(key, things)
        return things

    def inventory(self, scene: Place, cancelled: Cancelled = None) -> list[Thing]:
        """The things of the list. An object that answers to two names gets the better one."""
        key = scene.revision(), None
        things = self._found.get(key)
        if things is None:
            things = []
            for thing in self._sure_things(scene, cancelled):
                if not any(are_one(thing, other) for other in things):
                    things.append(thing)
            things.sort(key=lambda thing: -thing.score)
            self._remember(key, things)
        return things

    def distance(
        self, scene: Place, first: str, second: str, cancelled: Cancelled = None
    ) -> Distance:
        """Each is a text, which stands for its best object, or an object's id."""
        if reason := scene.verdict().reason:
            raise NotFoundError(f"the scene has no metres: {reason}")
        found = {text: self._named(scene, text, cancelled) for text in (first, second)}
        if missing := [f"{text!r:.100}" for text, things in found.items() if not things]:
            raise NotFoundError(f"{' and '.join(missing)} not found in the scene")
        one = found[first][0]
        other = next((thing for thing in found[second] if not are_one(one, thing)), None)
        if not other:
            raise NotFoundError(f"{first!r:.100} and {second!r:.100} were found as one object")
        return Distance(one.gap_to(other), one, other)

    def _sure_things(self, scene: Place, cancelled: Cancelled) -> list[Thing]:
        """The surest first. Nobody has said that these are there, so each needs more evidence."""
        survey = self._survey(scene, cancelled)
        scores, winners = survey.scores(self._words()[: self._listed]).max(dim=2)
        least_views = 2 if survey.axes is not None and len(survey.frames) > views.FEW else 1
        odds = []
        for word in winners[scores > LISTED].unique().tolist():
            for thing in self.find(scene, self._names[word], cancelled):
                if len(thing.seen) >= least_views and thing.score > LISTED / 2:
                    seen = self._opinion_on(thing.label, survey, cancelled)(thing.best_sightings)
                    odds.append((odds_of_being_there(thing.score, seen), thing))
        return [thing for sure, thing in sorted(odds, key=lambda pair: -pair[0]) if sure > SURE]

    def _named(self, scene: Place, text: str, cancelled: Cancelled) -> list[Thing]:
        if match := ID.fullmatch(text):
            things = self.find(scene, match[1], cancelled)
            return [thing for thing in things if text in thing.sighting_ids]
        return self.find(scene, text, cancelled)

    def _candidates(self, survey: Survey, label: str) -> Iterator[list[Candidate]]:
        """Those that have a place in the world, and then those that were seen with no depth."""
        query, head = self._boxes.text_vectors([caption(label), caption(head_of(label))])
        rivals = self._words()[self._rivals(label)]

        def judged(group: Joined) -> Candidate:
            best = torch.stack([each.vector for each in group.sightings[:BEST_VIEWS]]).mean(0)
            lead = float(best @ query - (rivals @ best).max()) if len(rivals) else 0
            return Candidate(_score(group, survey), group, lead, float(best @ (query - head)))

        def ranked(groups: list[Joined]) -> list[Candidate]:
            return sorted(map(judged, groups), key=lambda candidate: -candidate.score)

        sightings = survey.sightings(survey.scores(query[None])[..., 0])
        if survey.axes is not None:
            groups = join_in_world(sightings, partial(self._depth, survey), survey.axes)
            yield ranked(groups)
            best = max((group.sightings[0].score for group in groups), default=0)
            sightings = [sighting for sighting in sightings if sighting.score > best]
        yield ranked(join_by_looks(sightings))

    def _rivals(self, label: str) -> list[int]:
        """The places of the names that mean something else: no synonym, kind or sort of it."""
        (query,) = self._boxes.text_vectors([caption(label)])
        differs = (self._words()[:, :-1] @ query[:-1] < SYNONYM).tolist()
        return [
            place
            for place, name in enumerate(self._names)
            if differs[place] and name != head_of(label) and not name.endswith(label)
        ]

    def _opinion_on(self, label: str, survey: Survey, cancelled: Cancelled) -> Opinion:
        rivals = [self._names[place] for place in self._rivals(label)]
        return partial(self._opinion, label, rivals, survey.frames, cancelled)

    def _survey(self, scene: Place, cancelled: Cancelled) -> Survey:
        key = scene.revision()
        survey = self._surveys.get(key)
        if survey is None:
            chosen = self.views(scene)
            *_, contents = self._boxes.fill(scene, False, cancelled, chosen)
            rows = stacked(contents).view(len(chosen), BOXES, -1)
            axes = None if scene.verdict().reason else level_axes(scene.up())
            survey = Survey.of(scene.frames(chosen), rows, self._pads, axes, self._words())
            self._surveys.put(key, survey, survey.nbytes)
        return survey

    def _depth(self, survey: Survey, index: int) -> Depth | None:
        frame = survey.frames[index]
        if not frame.voxels:
            return None
        key = frame.key, repr(frame.camera)
        depth = self._depths.get(key)
        if depth is None:
            depth = frame.read_depth()
            self._depths.put(key, depth, depth.metres.nbytes)
        return depth

    def _words(self) -> Tensor:
        return self._boxes.text_vectors(list(map(caption, self._names)))

    def _remember(self, key: Hashable, things: list[Thing]) -> None:
        self._found.put(key, things, 1024 + 2**16 * len(things))


def _score(group: Joined, survey: Survey) -> float:
    """The mean of its best views. A view that should show it, and does not, counts as 0."""
    scores = [sighting.score for sighting in group.sightings[:BEST_VIEWS]]
    missed = 0
    if len(scores) < BEST_VIEWS and group.lifted:
        missed = survey.times_missed(group.points[::50], group.frames)
    return sum(scores) / min(BEST_VIEWS, len(scores) + missed)


def are_one(first: Thing, second: Thing) -> bool:
    """Whether the same boxes gave both, as they do for "sofa" and "couch"."""
    own, other = ({name.rpartition("@")[2] for name in t.sighting_ids} for t in (first, second))
    return 2 * len(own & other) >= min(len(own), len(other))
