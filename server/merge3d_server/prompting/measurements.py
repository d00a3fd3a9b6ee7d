"""What the server measures for a conversation, and how the model is told."""

import re
from collections.abc import Sequence

from merge3d.capture.loader import Loaded
from merge3d.index.objects.finder import Finder
from merge3d.index.objects.measuring import Measurement, Measurer
from merge3d.index.objects.questions import read_questions
from merge3d.media.decoder import Cancelled
from merge3d_server.prompting.turns import Turn

HISTORY = 4  # turns that keep their measurements. They lose them together, as they do their frames


def measure(
    finder: Finder, shown: Loaded, questions: Sequence[str], cancelled: Cancelled
) -> list[list[Measurement]]:
    """For each turn, or for none. Two scenes are two worlds, so just one must have metres."""
    first = (len(questions) - 1) // HISTORY * HISTORY
    asked = read_questions(questions[max(0, first - 1) :])[bool(first) :]
    if not any(each.kind for each in asked):
        return []
    scenes = [part for part in shown.parts if not part.verdict().reason]
    if len(scenes) != 1:
        return []
    measured = [Measurer(finder, scenes[0], each, cancelled).measure() for each in asked]
    return [*([] for _ in range(first)), *measured]


def with_facts(turn: Turn, measurements: list[Measurement]) -> Turn:
    """They stand after the turn's frames."""
    if not measurements:
        return turn
    place = max((at + 1 for at, part in enumerate(turn.parts) if part is None), default=0)
    facts = f"Measured: {_told(measurements)}\n"
    return turn._replace(parts=[*turn.parts[:place], facts, *turn.parts[place:]])


def right_answers(measurements: list[Measurement]) -> list[str]:
    """The facts as a sentence, and a lone number also with its unit or bare."""
    told = _told(measurements)
    amounts = re.findall(r" (\d[\d.]*)( (?:m|cm|mm|feet|inches)\b)?", told)
    answers = [told]
    if len(amounts) == 1:
        number, unit = amounts[0]
        answers += [number + end for end in ("", ".", unit, f"{unit}.")]
    return [f" {answer}" for answer in dict.fromkeys(answers)]


def _told(measurements: list[Measurement]) -> str:
    """A verdict stands alone, since its figures would lead a small model astray."""
    is_verdict = measurements[-1]["kind"] in ("nearest", "farthest", "comparison")
    return " ".join(each["text"] for each in (measurements[-1:] if is_verdict else measurements))
