"""What merging costs SmolVLM2: KL from the uncompressed model, correct answers and group spread.

python -m benchmarks.fidelity FOLDER
"""

from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.geometry import spread, token_points
from benchmarks.language import MAX_TOKENS, Judge, Language
from merge3d.backbones import CPU_MODEL
from merge3d.encoder import Encoder, Merged
from merge3d.layers.groups import kept_count
from merge3d.markdown import table
from merge3d.media.files import evenly_spaced
from merge3d.options import METHODS, Options
from merge3d_client.questions import Question, frames_of, read_questions

RETENTIONS = (0.3, 0.1, 0.05)
ENCODER_RETENTION = 0.375


@dataclass(frozen=True)
class Result:
    kl: float
    correct: list[bool]


class Examiner:
    """A scene's KL on its own questions, and which of them are answered correctly."""

    def __init__(self, language: Language, whole: Merged, questions: list[Question]) -> None:
        self._language, self._questions = language, questions
        self._judge = Judge(language, whole, [question.question for question in questions])
        self.whole = Result(0.0, self._marks(self._judge.answers))

    def __call__(self, merged: Merged) -> Result:
        context = self._judge.prefill(merged)
        answers = self._language.generate(context, MAX_TOKENS)
        return Result(self._judge.divergence(context), self._marks(answers))

    def _marks(self, answers: list[list[int]]) -> list[bool]:
        texts = self._language.tokenizer.batch_decode(answers, skip_special_tokens=True)
        return [q.is_correct(text) for q, text in zip(self._questions, texts, strict=True)]


def settings() -> list[Options]:
    exact = [Options(method=m, retention=r) for m in METHODS for r in RETENTIONS]
    return [
        *exact,
        Options(encoder_retention=ENCODER_RETENTION),
        Options(encoder_retention=ENCODER_RETENTION, retention=0.3),
        Options(encoder_retention=ENCODER_RETENTION, retention=0.3, method="merge3d-plus"),
    ]


def against_fewer_frames(
    encoder: Encoder, judge: Examiner, frames: list[Path]
) -> Iterator[dict[str, Any]]:
    """The whole frames that fit each budget, and merge3d-plus at exactly as many tokens."""
    each = encoder.backbone.layout.largest_scene(1).tokens
    total = each * len(frames)
    counts = {kept_count(total, retention) // each for retention in RETENTIONS} - {0}
    for count in sorted(counts, reverse=True):
        some = evenly_spaced(frames, count) if count > 1 else [frames[len(frames) // 2]]
        fewer = judge(encoder(some))
        ours = judge(encoder(frames, method="merge3d-plus", retention=(count * each + 0.5) / total))
        yield {
            "visual tokens": count * each,
            "fewer frames": f"{count} of {len(frames)}",
            "its KL": fewer.kl,
            "merge3d-plus KL": ours.kl,
            "its correct": sum(fewer.correct),
            "merge3d-plus correct": sum(ours.correct),
        }


def summary(options: Options, results: dict[str, Result], whole: list[bool]) -> dict[str, Any]:
    marks = [mark for result in results.values() for mark in result.correct]
    return {
        "method": options.method if options.retention < 1 else "none",
        "retention": options.retention,
        "encoder_retention": options.encoder_retention,
        "KL": f"{mean(result.kl for result in results.values()):.3f}",
        **{name: f"{result.kl:.3f}" for name, result in results.items()},
        f"correct of {len(marks)}": sum(marks),
        f"kept of {sum(whole)}": sum(a and b for a, b in zip(marks, whole, strict=True)),
    }


@torch.inference_mode()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="scenes and questions.jsonl, as for merge3d eval")
    parser.add_argument("--frames", type=int, default=16, help="most images taken from a scene")
    args = parser.parse_args()

    encoder = Encoder.load(CPU_MODEL, "cpu")
    layout = encoder.backbone.layout
    language = Language(CPU_MODEL, layout)
    results: dict[Options, dict[str, Result]] = {o: {} for o in (Options(), *settings())}
    spreads: dict[Options, list[float]] = {options: [] for options in results}
    fewer = []
    for name, questions in read_questions(args.folder).items():
        frames = frames_of(args.folder, name, args.frames)
        scene = encoder.read(frames)
        points = token_points(frames, scene.grids[0])
        judge = Examiner(language, encoder(frames), questions)
        results[Options()][name] = judge.whole
        for options in tqdm(settings(), desc=name):
            merged = encoder.merge(encoder.signals(scene, options), options)
            results[options][name] = judge(merged)
            if points is not None and options.retention < 1:
                spreads[options].append(spread(points, merged.plan))
        fewer += [{"scene": name} | row for row in against_fewer_frames(encoder, judge, frames)]

    whole = [mark for result in results[Options()].values() for mark in result.correct]
    rows = [
        summary(options, by_scene, whole)
        | {"spread (m)": f"{mean(spreads[options]):.2f}" if spreads[options] else ""}
        for options, by_scene in results.items()
    ]
    print(table(rows), table(fewer), sep="\n\n")


if __name__ == "__main__":
    main()
