"""What an English question wants to have measured, and of which things."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from merge3d.index.objects.phrases import LARGER, NEARER, UNITS, UNMEASURED, Named, things_in

LONGEST = 2000  # characters of a turn that are read, from its end
MOST_THINGS = 6
# The first kind of which any pattern matches a sentence is the turn's.
_KINDS = {
    "direction": (
        r"(?:which|what) (?:way|direction)",
        r"facing\b.*\b(?:left|right)",
        r"left or (?:my )?right|right or (?:my )?left",
        r"(?:my|our) (?:left|right)\b.*\b(?:or|behind)",
    ),
    "count": (rf"(?:how many|number of)(?! (?:square|{UNITS})\b)", r"(?:^|please |you )count"),
    "nearest": (NEARER,),
    "distance": (
        r"how (?:far|close|near|distant)",
        r"distances?|apart|gap|separat(?:e[sd]?|ion|ing)|clearance|spacing|(?:far|away) from",
        rf"(?:how much (?:space|room)|{UNITS}|how long|how wide|measure\w*)\b.*\bbetween",
        rf"(?:{UNITS}|how long|length|measure\w*)\b.*\bfrom",
    ),
    "size": (
        rf"(?:how|{UNITS}) (?:big|large|small|tall|high|wide|long|deep|thick)",
        r"sizes?|dimensions?|height|width|length|measurements?|measures?|fit",
        rf"{LARGER}\b.*\b(?:than|or)",
    ),
}
_NO_MATTER = re.compile(r"\b(?:closest|nearest) (?:points?|surfaces?|edges?)\b|(?<=\w)'m\b")
_ABOUT_OTHER_THINGS = re.compile(
    r"\b(?:colou?rs?|material|made of|describe|how long (?:has|have|did|ago|since))\b"
    r"|\bhow many .* (?:does|do) the (?!room).* have\b"
)
_CHOICE = re.compile(r"(?:^|\s)\(?[a-f][.):] ([a-z][a-z -]*?)(?=\s*(?:$|,|\(?[a-f][.):]))", re.M)
_FOLLOWS = re.compile(r"(?:and|(?:and )?(?:what|how) about)(?: (?:to|from))? (?:the )?[\w -]+\W*")
_ASKS_MORE = re.compile(
    r"(?:^|\s)\(?[a-f][.):] |\b(?:json|letter|option|yes|why|explain|describe|also|then|fit)\b"
    r"|.\band (?:what|which|where|how|is|are|tell)\b(?! about)"
    r"|(?:^|[.,] )(?:is|are|does|do|will|would|could)\b(?! you)(?!.* or )"
)
_REFERS_BACK = re.compile(r"\b(?:it|its|they|them|that one)\b")


class Asked(NamedTuple):
    kind: str | None  # direction, count, nearest, distance or size
    things: list[Named]
    text: str


def read_questions(turns: Sequence[str]) -> list[Asked]:
    """One for each of the user's turns. A follow-up may take its kind or a thing from the last."""
    found = [Asked(None, [], "")]
    for turn in turns:
        last, (kind, things, text) = found[-1], _read(turn)
        is_bare = len(things) == 1 and len(text.split()) <= 4 + things[0].label.count(" ")
        if not kind and is_bare and _FOLLOWS.fullmatch(text) and last.kind != "nearest":
            kind, text = last.kind if last.kind != "direction" else None, last.text
            things = [*last.things[: kind == "distance"], *things]
        elif _REFERS_BACK.search(text):
            things = [*last.things[: max(0, _needed(kind) - len(things))], *things]
        found.append(Asked(kind if things else None, things[:MOST_THINGS], text))
    return found[1:]


def _read(turn: str) -> Asked:
    text = _NO_MATTER.sub(" ", turn[-LONGEST:].lower().replace("\u2019", "'")).strip()
    sentences = re.split(r"(?<=[a-z)]{2}[.!])\s+|(?<=\?)\s+|\n", text)
    # Instructions such as "Give the distance in metres." count only where nothing asks.
    for candidates in [each for each in sentences if "?" in each], sentences:
        for kind, patterns in _KINDS.items():
            pattern = re.compile(rf"\b(?:{'|'.join(patterns)})\b")
            if question := next(filter(pattern.search, candidates), None):
                return _asked(kind, question, sentences, text)
    return Asked(None, things_in(text), text)


def _asked(kind: str, question: str, sentences: list[str], text: str) -> Asked:
    things = things_in(question, kind == "nearest", kind != "direction")
    is_lacking = len(things) < _needed(kind) and _REFERS_BACK.search(question)
    if kind == "direction" or is_lacking:  # the sentence before may have named them
        both = " ".join(sentences[: sentences.index(question) + 1][-2:])
        things = things_in(both, has_places=kind != "direction")
    if kind == "nearest":
        things += map(Named, _CHOICE.findall(text))
    if kind != "distance":
        things = list({thing.label: thing for thing in reversed(things)}.values())[::-1]
    if _ABOUT_OTHER_THINGS.search(question) or any(each.label in UNMEASURED for each in things):
        return Asked(None, things, text)
    later = " ".join(sentences[sentences.index(question) + 1 :])
    units = re.findall(rf"\bin (?:{UNITS})\b", later)
    return Asked(kind, things, " ".join([question, *units]))


def _needed(kind: str | None) -> int:
    return 2 if kind in ("distance", "nearest") else 1


def wants_only_the_measurement(turn: str) -> bool:
    """Whether it asks nothing else, offers no choices by letter, and is not one of yes or no."""
    text = turn.lower()
    return text.count("?") < 2 and len(text) < LONGEST and not _ASKS_MORE.search(text)
