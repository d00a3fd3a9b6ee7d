"""The few facts that a question needs, as sentences for the model and as data for a program."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from merge3d.capture.shapes import distances
from merge3d.capture.surfaces import level_axes
from merge3d.errors import NotFoundError
from merge3d.index.objects.finder import Finder, Place, are_one
from merge3d.index.objects.names import plural, singular
from merge3d.index.objects.phrases import CAMERA, Named
from merge3d.index.objects.questions import Asked
from merge3d.index.objects.thing import Thing
from merge3d.media.decoder import Cancelled

Measurement = dict[str, Any]
"""Its `kind`, its `text`, the `objects` that it is of, and the values of its kind."""
BESIDE = 0.5  # metres, within which a thing is on or by another
NEWEST = 64  # frames, among which the user's place is looked for
UNITS = {  # by a question's words: the name, and how many make a metre
    r"\bcentimet|\bcm\b": ("cm", 100),
    r"\bmillimet|\bmm\b": ("mm", 1000),
    r"\bfeet\b|\bfoot\b|\bft\b": ("feet", 1 / 0.3048),
    r"\binch": ("inches", 1 / 0.0254),
}
SIDES = {
    "long|length": (0, "long"),
    "wid|narrow": (1, "wide"),
    "tall|high|height|short": (2, "tall"),
}
WAYS = "ahead", "ahead and to the left", "to the left", "behind and to the left", "behind"


class Measurer:
    """For one question about one scene with metres."""

    def __init__(self, finder: Finder, scene: Place, asked: Asked, cancelled: Cancelled) -> None:
        self._finder, self._scene, self._asked, self._cancelled = finder, scene, asked, cancelled
        stated = (unit for words, unit in UNITS.items() if re.search(words, asked.text))
        unit: tuple[str, float] = next(stated, ("m", 1))
        self._unit, self._per_metre = unit

    def measure(self) -> list[Measurement]:
        kinds: dict[str | None, Callable[[list[Named]], list[Measurement]]] = {
            "count": self._count,
            "distance": self._distance,
            "nearest": self._nearest,
            "size": self._size,
            "direction": self._direction,
        }
        try:
            return kinds[self._asked.kind](self._asked.things) if self._asked.kind else []
        except NotFoundError as error:
            return [_fact("missing", f"{error}".capitalize() + ".", [])]

    def _count(self, named: list[Named]) -> list[Measurement]:
        facts = []
        for each in named:
            if each.label == CAMERA:
                continue
            things, where = self._find(each.label), ""
            if each.near:
                if not (places := self._placed(each.near)):
                    continue  # it may be a part of the place, such as "in the kitchen"
                things = [t for t in self._placed(each.label) if _least_gap(t, places) < BESIDE]
                where = f" on or by the {each.near}"
            held = f"is 1 {singular(each.label)}"
            held = held if len(things) == 1 else f"are {len(things)} {plural(each.label)}"
            text = f"There {held}{where}."
            facts.append(_fact("count", text, things, count=len(things)))
        return facts

    def _distance(self, named: list[Named]) -> list[Measurement]:
        if len(named) == 1 and re.search(r"\b(?:apart|between)\b", self._asked.text):
            named = named * 2  # "the two doors"
        first, *others = named if len(named) > 1 else [*named, Named(CAMERA)]
        if first.label == CAMERA:
            return [
                self._from_camera(self._best(other)) for other in others if other.label != CAMERA
            ]
        one = self._best(first)
        return [
            self._from_camera(one)
            if other.label == CAMERA
            else self._gap(one, self._best(other, one))
            for other in others
        ]

    def _nearest(self, named: list[Named]) -> list[Measurement]:
        start = next((n for n in reversed(named) if n.after in ("to", "from")), Named(CAMERA))
        anchor = None if start.label == CAMERA else self._best(start)
        labels = [each.label for each in named if each is not start and each.label != CAMERA]
        groups = [self._placed(label) for label in labels]
        if not labels:
            listed = self._finder.inventory(self._scene, self._cancelled)
            groups = [[thing] for thing in listed if thing.point]
        is_far = bool(re.search(r"\bf[au]rthe", self._asked.text))
        gaps = []
        for things in groups:
            others = [thing for thing in things if not (anchor and are_one(anchor, thing))]
            own = [self._gap(t, anchor) if anchor else self._from_camera(t) for t in others]
            own.sort(key=lambda fact: fact["metres"], reverse=is_far and len(groups) == 1)
            gaps += own[:1]
        if not gaps:
            raise NotFoundError(f"no {' or '.join(labels) or 'other thing'} was found")
        gaps.sort(key=lambda fact: fact["metres"], reverse=is_far)
        if len(labels) == 1:
            return gaps
        winner = gaps[0]["objects"][0]
        way = "farthest from" if is_far else "closest to"
        text = f"The {winner['label']} is {way} the {start.label}."
        verdict = {"kind": "farthest" if is_far else "nearest", "text": text}
        return [*gaps[: len(labels) or 1], gaps[0] | verdict]

    def _size(self, named: list[Named]) -> list[Measurement]:
        text = self._asked.text
        for each in named:  # a "long table" is not asked for its length
            text = text.replace(each.label, "")
        if re.search(r"\b(?:off|above|from) the (?:floor|ground)", text):
            return []
        sides = [side for words, side in SIDES.items() if re.search(rf"\b(?:{words})", text)]
        facts, amounts = [], []
        for thing in (self._best(each) for each in named if each.label != CAMERA):
            assert thing.size
            length, width, height = thing.size
            if "longest" in text:
                told = {"in its longest dimension": max(thing.size)}
            elif sides == [SIDES["wid|narrow"]] and (width < length / 3 or height > length):
                told = {"wide": length}  # a door's or a picture's width is not its thickness
            else:
                told = {word: thing.size[side] for side, word in sides or SIDES.values()}
            words = ", ".join(f"{self._spell(metres)} {word}" for word, metres in told.items())
            facts.append(_fact("size", f"The {thing.label} is {words}.", [thing], size=thing.size))
            amounts.append(math.prod(told.values()))
        asked = re.search(r"\b(tall|high|wid|long|bigg|larg|(short|narrow|small))e(r|st)\b", text)
        if asked and len(facts) > 1 and asked[0] != "longest":
            (winner,) = facts[amounts.index(min(amounts) if asked[2] else max(amounts))]["objects"]
            verdict = f"The {winner['label']} is {asked[0]}."
            facts.append({"kind": "comparison", "text": verdict, "objects": [winner]})
        return facts

    def _direction(self, named: list[Named]) -> list[Measurement]:
        """From beside one thing while facing another, or else as the newest frame looks."""
        viewpoint = [each for each in named if each.label != CAMERA]
        target = viewpoint.pop() if viewpoint else None
        faced = next((each for each in viewpoint if each.after in ("facing", "face")), None)
        stand = next((each for each in viewpoint if each is not faced), None)
        if not target or (stand and not faced):
            return []  # "left of the sofa" depends on where one looks from
        things = [self._best(each) for each in (stand, faced, target) if each]
        pose = self._newest_pose()
        start = np.array(things[0].point) if stand else pose[:3, 3]
        ahead = things[-2].point - start if faced else pose[:3, 2]
        axes = level_axes(self._scene.up())[:2]
        turn = complex(*axes @ (things[-1].point - start)) * complex(*axes @ ahead).conjugate()
        degrees = math.degrees(np.angle(turn))
        way = WAYS[round(abs(degrees) / 45)].replace("left", "left" if degrees > 0 else "right")
        side = "left" if degrees > 0 else "right"
        way += f", a little to the {side}" * (side not in way)
        where = f"From the {stand.label if stand else CAMERA}"
        where += f", facing the {faced.label}" if faced else ""
        text = f"{where}, the {target.label} is {way}."
        return [_fact("direction", text, things, degrees_left=degrees)]

    def _gap(self, first: Thing, second: Thing) -> Measurement:
        metres = first.gap_to(second)
        text = f"The {first.label} is {self._spell(metres)} from the {second.label}."
        return _fact("distance", text, [first, second], metres=metres)

    def _from_camera(self, thing: Thing) -> Measurement:
        metres = float(distances(self._newest_pose()[None, :3, 3], thing.points())[0])
        text = f"The {thing.label} is {self._spell(metres)} from the camera."
        return _fact("distance", text, [thing], metres=metres)

    def _newest_pose(self) -> np.ndarray:
        _, count = self._scene.revision()
        for frame in reversed(self._scene.frames(range(count)[-NEWEST:]).values()):
            if frame.camera and frame.camera.pose and not frame.no_metres:
                return np.array(frame.camera.pose)
        raise NotFoundError("the camera's place is not known")

    def _find(self, label: str) -> list[Thing]:
        return self._finder.find(self._scene, label, self._cancelled)

    def _placed(self, label: str) -> list[Thing]:
        return [thing for thing in self._find(label) if thing.point]

    def _best(self, named: Named, besides: Thing | None = None) -> Thing:
        things = [t for t in self._find(named.label) if not (besides and are_one(t, besides))]
        if not things:
            other = "other " * bool(self._find(named.label))
            raise NotFoundError(f"no {other}{named.label} was found, so it cannot be measured")
        things[0].points()  # which raises if it has no depth
        if named.near and len(things) > 1 and (places := self._placed(named.near)):
            return min(things, key=lambda thing: _least_gap(thing, places))
        return things[0]

    def _spell(self, metres: float) -> str:
        amount = metres * self._per_metre
        digits = 0 if self._per_metre > 10 else 1 if amount >= 1 else 2
        return f"{amount:.{digits}f} {self._unit}"


def _least_gap(thing: Thing, others: list[Thing]) -> float:
    return min(map(thing.gap_to, others))


def _fact(kind: str, text: str, things: list[Thing], **values: Any) -> Measurement:
    return {"kind": kind, "text": text, **values, "objects": [thing.facts() for thing in things]}
