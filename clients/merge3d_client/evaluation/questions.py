"""A folder of scenes and questions, and what counts as a correct answer."""

import re
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from merge3d.errors import InputError
from merge3d_client.evaluation import marking

Text = Annotated[str, Field(min_length=1)]


class Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    scene: Text
    question: Text
    accept: Annotated[list[Text], Field(min_length=1)] | None = None
    choices: Annotated[list[Text], Field(min_length=2, max_length=26)] | None = None
    tolerance: str | None = Field(default=None, pattern=r"^(\d+\.?\d*|\.\d+)(e-\d+)? ?%?$")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields and not name.startswith("_"):
                raise ValueError(
                    f"unknown field {name!r:.40}; the fields are {', '.join(cls.model_fields)}, "
                    "and your own if they start with _"
                )
        return fields

    @model_validator(mode="after")
    def _check_accepted(self) -> Self:
        for word in self.accept or ():
            if self.choices and marking.option(word, self.choices) is None:
                raise ValueError(f"accept holds {word!r}, which is no choice or letter of one")
            if self.tolerance and marking.number(word) is None:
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
        said, accepted = marking.conclusion(answer), self.accept or []
        if self.choices:
            chosen = marking.choice(said, self.choices)
            return chosen in [marking.option(word, self.choices) for word in accepted]
        if self.tolerance:
            return any(self._near(said, word) for word in accepted)
        return any(marking.says(said, word, self.question) for word in accepted)

    def agrees(self, answer: str, other: str) -> bool:
        """The same words, whatever their case and punctuation; or the same choice or number."""
        ours, theirs = marking.conclusion(answer), marking.conclusion(other)
        if self.choices and (chosen := marking.choice(theirs, self.choices)) is not None:
            return marking.choice(ours, self.choices) == chosen
        same = re.findall(r"\w+", marking.folded(ours)) == re.findall(
            r"\w+", marking.folded(theirs)
        )
        return same or bool(self.tolerance and self._near(ours, theirs))

    def _near(self, answer: str, truth: str) -> bool:
        ours, theirs = (marking.number(text, self.question) for text in (answer, truth))
        if ours is None or theirs is None:
            return False
        given = self.tolerance or "0"
        allowed = float(given.rstrip("%")) * (abs(theirs) / 100 if "%" in given else 1)
        return abs(ours - theirs) <= allowed + 1e-9 * abs(theirs)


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
