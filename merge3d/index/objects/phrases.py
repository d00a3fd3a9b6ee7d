"""The things that an English sentence names.

A name follows an article, or a word such as "between". It ends before a word of grammar.
"""

import re
from itertools import pairwise
from typing import NamedTuple

CAMERA = "camera"  # stands for the user, who is where the newest frame was taken
UNITS = r"(?:centi|milli)?met(?:er|re)s?|cm|mm|m|feet|foot|ft|inch(?:es)?|yards?|steps"
NEARER = r"(?:clos|near|farth|furth)e(?:r|st)"
LARGER = r"(?:tall|high|short|wid|narrow|long|bigg|larg|small)e(?:r|st)"
UNMEASURED = {"wall", "walls", "floor", "ground", "ceiling"}  # which no box holds


def _words(text: str) -> set[str]:
    return set(text.split())


_ARTICLES = _words("the a an my our your that this these those each any")
_OPENERS = _words("between from to and or than of many count which distance is are , ( :") | {""}
_WEAK_OPENERS = _words("to and , : distance is are") | {""}  # after which a verb is as likely
_PLACES = _words("on in inside near by beside under above behind at around over below against")
_GRAMMAR = _words(
    """
    about across all along altogether am answer apart approximately are as away be been between
    both but can compared could count did distance do does exactly exist exists facing far fit for
    from go goes had has have here how i if into is it its less lie lies located many me measure
    measured measures more need now of off one or other overall placed please positioned present
    reach really relative roughly s seen separate separates separating sit sits sitting situated so
    stand standing stands than them then there they through to together total toward towards two us
    visible was we were what when where which while who will with would you and
    """
)
_ENDS = _ARTICLES | _PLACES | _GRAMMAR
_COMPOUNDS = {"trash can", "garbage can", "watering can", "soda can", "tv stand", "night stand"}
_USER = _words("me us here camera robot position location")
_NO_THING = re.compile(
    rf"(?:.*[ -])?(?:{UNITS}|{NEARER}|{LARGER}|distances?|gap|sizes?|dimensions?"
    r"|height|width|length"
    r"|measurements?|number|space|spacing|clearance|separation|left|right|back|front|middle|way"
    r"|side|direction|points?|surfaces?|edges?|cent(?:er|re)s?|line|path|objects?|things?|items?"
    r"|ones|room|scene|place|video|walk|capture|scan|images?|frames|views?|word|phrase|letter"
    r"|options?|choices?|following|question|estimate|idea|tall|high|wide|long|deep|big|large|close"
    r"|top|tell|give|find|calculate|compute)"
)
_NOT_OF_THE_NAME = re.compile(rf"^{NEARER} |(?: (?:{NEARER}|{LARGER}|left|right|tall|wide|long))+$")
_REWORDINGS = {
    r"\bin (?:the|this) (?:picture|photo)|\bin front\b|\b(?<=the )two\b": " ",
    r"\bnext to\b|\bon top of\b": "by",
    r"\b(?:am i|are we|where i am)\b": "from me",
}


class Named(NamedTuple):
    label: str
    near: str | None = None  # "the cup on the table" is the one by that thing
    after: str = ""  # the word before it, and before its article


def things_in(sentence: str, is_a_list: bool = False, has_places: bool = True) -> list[Named]:
    """In order. Names in a list need no article. With `has_places`, "by the door" says which."""
    for old, new in _REWORDINGS.items():
        sentence = re.sub(old, new, sentence)
    words = ["", "", *re.findall(r"[^\W\d_]+(?:-[^\W\d_]+)*|[^\w\s]", sentence)]
    has_articles = any(a == "the" and _is_a_name(b) for a, b in pairwise(words))
    things: list[Named] = []
    end = 2
    while (start := end) < len(words):
        before = words[start - 1]
        after = words[start - 2] if before in _ARTICLES else before
        end = max(_end_of_name(words, start), start + 1)
        if before not in _ARTICLES | _OPENERS or words[end : end + 1] == ["distance"]:
            continue
        if words[start] in _USER and end == start + 1:
            things.append(Named(CAMERA, after=after))
            continue
        label = _NOT_OF_THE_NAME.sub("", " ".join(words[start:end]))
        is_listed = is_a_list and before not in ("to", "is", "are", "")
        if not _is_a_name(label) or (has_articles and before in _WEAK_OPENERS and not is_listed):
            continue
        if has_places and after in _PLACES and things and things[-1].label != CAMERA:
            things[-1] = things[-1]._replace(near=None if label in UNMEASURED else label)
        else:
            things.append(Named(label, after=after))
    return things


def _is_a_name(label: str) -> bool:
    return label[:1].isalpha() and label not in _ENDS and not _NO_THING.fullmatch(label)


def _end_of_name(words: list[str], start: int) -> int:
    for place, word in enumerate(words[start:], start):
        is_within = place > start and (
            f"{words[place - 1]} {word}" in _COMPOUNDS
            or (word == "of" and _joins(words[place - 1 : place + 2 : 2]))
        )
        if not is_within and (word in _ENDS or not word[0].isalpha()):
            return place
    return len(words)


def _joins(around: list[str]) -> bool:
    """Whether "of" between these words is part of a name, as in "chest of drawers"."""
    return len(around) == 2 and all(map(_is_a_name, around))
