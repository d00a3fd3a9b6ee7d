"""A folder of scenes and questions, and what counts as a correct answer."""

import re
import unicodedata
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from merge3d.capture.formats import View, read_views
from merge3d.errors import InputError
from merge3d.media.files import evenly_spaced

Text = Annotated[str, Field(min_length=1)]
_WORDS = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    *("nineteen", "twenty"),
]
_NUMBER = re.compile(
    rf"(?<![\w.-])(?:-?(?:\d+(?:,\d{{3}})*(?:\.\d+)?|\.\d+)|(?:{'|'.join(_WORDS)})\b)"
)


class Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    scene: Text
    question: Text
    accept: Annotated[list[Text], Field(min_length=1)] | None = None
    choices: Annotated[list[Text], Field(min_length=2, max_length=26)] | None = None
    tolerance: str | None = Field(default=None, pattern=r"^(\d+\.?\d*|\.\d+)(e-\d+)? ?%?$")

    @model_validator(mode="after")
    def _check_accepted(self) -> Self:
        for word in self.accept or ():
            if self.choices and self._option(word) is None:
                raise ValueError(f"accept holds {word!r}, which is no choice or letter of one")
            if self.tolerance and _number(word) is None:
                raise ValueError(f"with a tolerance, accept must hold numbers, not {word!r}")
        return self

    def prompt(self) -> str:
        options = [
            f"{x}. {text}" for x, text in zip(ascii_uppercase, self.choices or (), strict=False)
        ]
        ending = ["Answer with the option's letter."] * bool(options)
        return "\n".join([self.question, *options, *ending])

    def is_correct(self, answer: str) -> bool:
        """An accepted choice, a number within the tolerance, or else an accepted word."""
        if self.choices:
            return self._choice(answer) in map(self._option, self.accept or ())
        if self.tolerance:
            return any(self._near(answer, word) for word in self.accept or ())
        return any(_holds(answer, word) for word in self.accept or ())

    def agrees(self, answer: str, other: str) -> bool:
        """The same words, whatever their case and punctuation; or the same choice or number."""
        if self.choices and self._choice(other) is not None:
            return self._choice(answer) == self._choice(other)
        same = re.findall(r"\w+", _folded(answer)) == re.findall(r"\w+", _folded(other))
        return same or bool(self.tolerance and self._near(answer, other))

    def _option(self, word: str) -> int | None:
        """A choice's text, or else its letter."""
        texts = [_folded(text) for text in self.choices or ()]
        for names in texts, list(ascii_uppercase[: len(texts)].lower()):
            if _folded(word) in names:
                return names.index(_folded(word))
        return None

    def _choice(self, answer: str) -> int | None:
        """A letter that stands as an option does, or else the one choice that is named."""
        choices = self.choices or []
        letters = ascii_uppercase[: len(choices)]
        if found := re.search(rf"(?<![\w'])([{letters}])(?=[.):*,\n]|\s*$| is\b)", answer):
            return letters.index(found[1])
        named = [text for text in choices if _holds(answer, text)]
        named = [a for a in named if not any(a != b and _holds(b, a) for b in named)]
        return choices.index(named[0]) if len(named) == 1 else self._option(answer.strip(" .()"))

    def _near(self, answer: str, truth: str) -> bool:
        ours, theirs, given = _number(answer), _number(truth), self.tolerance or "0"
        if ours is None or theirs is None:
            return False
        allowed = float(given.rstrip("%")) * (abs(theirs) / 100 if "%" in given else 1)
        return abs(ours - theirs) <= allowed * (1 + 1e-9)


def read_questions(folder: Path) -> dict[str, list[Question]]:
    """The lines of `questions.jsonl`, by scene."""
    path = folder / "questions.jsonl"
    by_scene: dict[str, list[Question]] = {}
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8: save it in that encoding") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            question = Question.model_validate_json(line)
        except ValidationError as error:
            fault = error.errors()[0]
            field = "".join(f"{name}: " for name in fault["loc"][:1])
            raise InputError(f"{path}, line {number}: {field}{fault['msg']}") from None
        by_scene.setdefault(question.scene, []).append(question)
    if not by_scene:
        raise InputError(f"{path} holds no questions")
    return by_scene


def frames_of(folder: Path, scene: str, most: int) -> list[View]:
    """A folder's or a capture's views, evenly thinned; or the image or video of that name."""
    return evenly_spaced(read_views(folder / scene), most)


def _holds(answer: str, word: str) -> bool:
    """Whole, in any letter case."""
    return re.search(rf"(?<!\w){re.escape(_folded(word))}(?!\w)", _folded(answer)) is not None


def _number(text: str) -> float | None:
    """The first, in digits or as a small word."""
    if not (found := _NUMBER.search(_folded(text))):
        return None
    return _WORDS.index(found[0]) if found[0] in _WORDS else float(found[0].replace(",", ""))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
