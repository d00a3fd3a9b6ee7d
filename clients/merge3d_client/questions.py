"""A folder of scenes and questions, and what counts as a correct answer."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from merge3d.errors import InputError
from merge3d.media.files import evenly_spaced, scene_files


class Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    scene: str = Field(min_length=1)
    question: str = Field(min_length=1)
    accept: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1)

    def is_correct(self, answer: str) -> bool:
        """Whether the answer holds an accepted word, whole, in any letter case."""
        words = "|".join(re.escape(_folded(word)) for word in self.accept)
        return re.search(rf"(?<!\w)(?:{words})(?!\w)", _folded(answer)) is not None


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


def frames_of(folder: Path, scene: str, most: int) -> list[Path]:
    """The images in `scene/frames` or `scene`, evenly thinned; or the video of that name."""
    path = folder / scene
    return evenly_spaced(scene_files(path / "frames" if (path / "frames").is_dir() else path), most)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
