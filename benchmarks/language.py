"""SmolVLM2 under transformers, as the judge of what a merge loses."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from merge3d.backbones import CPU_MODEL
from merge3d.encoder import Encoder, Merged
from merge3d.options import Options
from merge3d.scene import Scene
from merge3d.tune.language_model import LanguageModel

MAX_TOKENS = 24
# `merge3d tune` asks none of these.
OPEN_QUESTIONS = (
    "Describe this room in detail.",
    "What objects are on the table?",
    "What color is the floor?",
    "What is next to the chair?",
    "How many chairs are there?",
    "What is on the wall?",
    "List the furniture.",
    "What kind of place is this?",
)


def load(merger: str | None = None) -> tuple[Encoder, LanguageModel]:
    encoder = Encoder.load(CPU_MODEL, "cpu", merger=merger)
    return encoder, LanguageModel(CPU_MODEL, encoder.backbone.layout, torch.device("cpu"))


def merged(encoder: Encoder, scene: Scene, **options: object) -> Merged:
    parsed = Options.parse(options)
    return encoder.merge(encoder.signals(scene, parsed), parsed)


class Judge:
    """Compares merges of one scene with the uncompressed model, along that model's own answers."""

    def __init__(
        self, language: LanguageModel, whole: Merged, questions: Sequence[str] = OPEN_QUESTIONS
    ) -> None:
        self._language, self._questions = language, questions
        self._lesson = language.lesson(self._grids(whole), whole, questions, MAX_TOKENS)

    @torch.no_grad()
    def divergence(self, merged: Merged) -> float:
        """`merged` may be of fewer frames than the whole."""
        context, _ = self._language.prompts(self._grids(merged), self._questions[:1])
        return float(self._language.divergence(replace(self._lesson, context=context), merged))

    def _grids(self, merged: Merged) -> list[tuple[int, int]]:
        frame = self._language.layout.largest_scene(1)
        return frame.grids * (len(merged.plan.assignment) // frame.tokens)
