"""Examples for the merger, a step of training, and its loss on scenes that were held out."""

import math
import random
from dataclasses import dataclass
from statistics import fmean

import torch

from merge3d.encoder import Encoder, Merged
from merge3d.merge.methods import decide
from merge3d.merge.plan import Plan
from merge3d.merge.signals import Signals
from merge3d.merge.tuned import Merger
from merge3d.options import TUNED, Options
from merge3d.scene import Scene
from merge3d.tune.language_model import LanguageModel, Lesson
from merge3d.tune.questions import BRIEF, QUESTIONS

FAST = 0.375  # the `encoder_retention` whose loss is repaired
CHECKS = (
    Options(retention=0.3),
    Options(retention=0.1),
    Options(retention=0.5, encoder_retention=FAST),
)
ASKED, STUDIED, ANSWER_TOKENS = 8, 3, 20  # questions about a scene, and of those in one step
DRIFT = 2  # how much halving the hidden states' error counts, where halving the KL counts 1
RATES = {
    "read": 1.6e-3,
    "write": 1.2e-3,
    "shift": 1.1e-2,
    "gains": 1.6e-2,
    "weigh": 3e-2,
    "notice": 1.6e-3,
}
TUNED_WIDTH = 960  # a wider model's rows take smaller steps


@dataclass(frozen=True)
class Example:
    lesson: Lesson
    signals: dict[float, Signals]  # in host memory, by `encoder_retention`

    @property
    def nbytes(self) -> int:
        states = sum(states.nbytes for states in self.lesson.states)
        return states + sum(signals.nbytes for signals in self.signals.values())


class Trainer:
    def __init__(self, encoder: Encoder, language: LanguageModel, merger: Merger) -> None:
        self._encoder, self._language, self._random = encoder, language, random.Random(0)
        self.merger, self._steps = merger.to(language.device), 0
        wide = TUNED_WIDTH / len(merger.notice)
        rates = RATES | {name: RATES[name] * wide for name in ("read", "notice")}
        groups = [
            {"params": [value], "peak": rates[name.partition(".")[0]]}
            for name, value in merger.named_parameters()
        ]
        self._optimiser = torch.optim.Adam(groups, betas=(0.8, 0.98))

    def example(self, scene: Scene, fast: bool) -> Example:
        signals = {}
        for budget in (1, FAST) if fast else (1,):
            found = self._encoder.signals(scene, Options(retention=0.5, encoder_retention=budget))
            # Gradients cannot pass by tensors that were made in inference mode.
            signals[budget] = found.map(lambda x: x.to("cpu", copy=True))
        whole = Merged(signals[1].fused, Plan.identity(scene.tokens))
        brief = ASKED - 2 if len(scene.views) == 1 else 1
        questions = self._random.sample(QUESTIONS, ASKED - brief) + self._random.sample(
            BRIEF, brief
        )
        return Example(self._language.lesson(scene.grids, whole, questions, ANSWER_TOKENS), signals)

    def step(self, example: Example, progress: float) -> None:
        """`progress` runs from 0 to 1 over the training."""
        retention = math.exp(self._random.uniform(math.log(0.06), math.log(0.5)))
        options = Options(retention=retention)
        is_budgeted = FAST in example.signals and example.signals[FAST].shares is not None
        if is_budgeted and self._random.random() < 0.5:
            options = Options(retention=self._random.choice([0.3, 0.5, 1]), encoder_retention=FAST)
        self._steps += 1
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak"] * min(1, self._steps / 5) * max(0, 1 - progress)
        lesson = example.lesson.some(self._random.sample(range(ASKED), STUDIED))
        self._optimiser.zero_grad()
        divergence, drift = self._language.losses(lesson, self._merged(example, options, True))
        (divergence.clamp_min(1e-6).log() + DRIFT * drift.log()).backward()
        # Every step is as long as any other, so that no one example can throw it off.
        if torch.nn.utils.clip_grad_norm_(self.merger.parameters(), 1e-3).isfinite():
            self._optimiser.step()

    @torch.no_grad()
    def check(self, examples: list[Example], tuned: bool = True) -> list[float]:
        """The mean KL under each of `CHECKS`, of this merger or else of `merge3d-plus`."""

        def divergence(example: Example, options: Options) -> float:
            merged = self._merged(example, options, tuned)
            return float(self._language.divergence(example.lesson, merged))

        return [fmean(divergence(example, options) for example in examples) for options in CHECKS]

    def _merged(self, example: Example, options: Options, tuned: bool) -> Merged:
        signals = example.signals[options.encoder_retention].to(self._language.device)
        plan = decide(signals, options.model_copy(update={"method": TUNED}) if tuned else options)
        return Merged(self.merger(signals, plan) if tuned else plan.apply(signals.fused), plan)
