"""The names of things, as the detector takes them."""

import re
from importlib.resources import files
from pathlib import Path

from merge3d.errors import InputError

LONGEST = 200  # characters
_IRREGULAR = {"people": "person", "men": "man", "women": "woman", "children": "child"}
_IRREGULAR |= {"mice": "mouse", "knives": "knife", "tvs": "tv"}
_NO_PLURAL = re.compile(r"(ss|us|is|stairs|glasses|scissors|blinds|headphones|lens|canvas)$")
_ENDINGS = (r"lves$", "lf"), (r"(ch|sh|x|ss)es$", r"\1"), (r"(?<=..[^aeiou])ies$", "y"), (r"s$", "")


def label_of(text: str) -> str:
    """In lower case, without its article."""
    words = text[:LONGEST].encode(errors="replace").decode().lower().split()
    has_article = len(words) > 1 and words[0] in ("a", "an", "the")
    return " ".join(words[has_article:])


def singular(label: str) -> str:
    head, of, rest = label.partition(" of ")
    *before, word = head.split(" ")
    if word in _IRREGULAR:
        word = _IRREGULAR[word]
    elif len(word) > 3 and not _NO_PLURAL.search(word):
        word = next((re.sub(*pair, word) for pair in _ENDINGS if re.search(pair[0], word)), word)
    return " ".join([*before, word]) + of + rest


def plural(label: str) -> str:
    is_plural = singular(label) != label or label.endswith("s") or " of " in label
    return label if is_plural else label + ("es" if re.search("(ch|sh|x)$", label) else "s")


def head_of(label: str) -> str:
    """The kind of thing: "pillow" for "red pillow", and "chair" for "chair with wheels"."""
    return re.split(r" (?:of|with|on|in|for) ", label)[0].split(" ")[-1]


def caption(label: str) -> str:
    return f"a photo of a {label}"


def read_vocabulary(path: str | None = None) -> list[str]:
    """One name a line. The default is a list of indoor things."""
    file = Path(path) if path else files(__package__) / "things.txt"
    lines = file.read_text(encoding="utf-8-sig").splitlines()
    if names := list(dict.fromkeys(filter(None, map(label_of, lines)))):
        return names
    raise InputError(f"{path} names no things")
