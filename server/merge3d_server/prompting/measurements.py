"""What the server measures for a conversation, and how the model is told."""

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
    """They stand after the turn's frames, and before its question. A verdict stands alone."""
    if not measurements:
        return turn
    is_verdict = measurements[-1]["kind"] in ("nearest", "farthest", "comparison")
    told = measurements[-1:] if is_verdict else measurements
    facts = f"Measured: {' '.join(each['text'] for each in told)}\n"
    last_text = max(place for place, part in enumerate(turn.parts) if part)
    media = [place for place, part in enumerate(turn.parts) if part is None]
    place = media[-1] + 1 if media else 0
    return turn._replace(
        parts=[*turn.parts[:place], "\n" * (place > last_text) + facts, *turn.parts[place:]]
    )
