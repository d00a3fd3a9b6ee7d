"""`merge3d eval`: accuracy, tokens and latency by method and retention, on a running server."""

import csv
import secrets
import sys
import time
from argparse import Namespace
from importlib.util import find_spec
from statistics import mean, median
from typing import Any, NamedTuple

from tqdm import tqdm

from merge3d.errors import InputError
from merge3d.markdown import table
from merge3d.options import Options
from merge3d_client.client import Client
from merge3d_client.questions import Question, frames_of, read_questions
from merge3d_client.scene import Scene

Row = dict[str, Any]


class Trial(NamedTuple):
    correct: bool
    tokens: int
    first_token: float
    total: float


def run(client: Client, args: Namespace) -> None:
    if args.frames < 1:
        raise InputError("--frames must be at least 1")
    questions = read_questions(args.folder)
    scenes = {name: client.scene(frames_of(args.folder, name, args.frames)) for name in questions}
    shared = {name: value for name, value in vars(args).items() if name in Options.model_fields}
    settings = [Options.parse(shared | {"retention": 1})] + [
        Options.parse(shared | {"method": method, "retention": retention})
        for method in args.methods
        for retention in args.retentions
        if retention != 1
    ]
    trials: dict[Options, list[Trial]] = {options: [] for options in settings}
    with (
        open(f"{args.out}.csv", "a", newline="") as file,  # a bad path fails before the work
        tqdm(total=len(trials) * sum(map(len, questions.values())), unit="answer") as bar,
    ):
        for name, scene in scenes.items():
            bar.set_description(name)
            for options in trials:
                _ask(scene, questions[name][0], options, max_tokens=1)  # encodes, unmeasured
                for question in questions[name]:
                    trials[options].append(_ask(scene, question, options, args.max_tokens))
                    bar.update()
            scene.delete()
        rows = [_row(options, results) for options, results in trials.items()]
        file.truncate(0)
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    print(table(rows))
    if find_spec("matplotlib"):
        _plot(rows, f"{args.out}.png")
        print(f"Wrote {args.out}.csv and {args.out}.png", file=sys.stderr)
    else:
        print(f"Wrote {args.out}.csv. For a plot, install the `plot` extra.", file=sys.stderr)


def _ask(scene: Scene, question: Question, options: Options, max_tokens: int) -> Trial:
    start, first = time.perf_counter(), None
    answer = scene.ask(
        question.question,
        temperature=0,
        max_tokens=max_tokens,
        extra_body={"cache_salt": secrets.token_hex(8)},  # every answer pays for its own prefill
        **options.given(),
    )
    for _ in answer:
        first = first or time.perf_counter()
    end = time.perf_counter()
    correct = question.is_correct(answer.text)
    return Trial(correct, answer.kept_tokens, (first or end) - start, end - start)


def _row(options: Options, trials: list[Trial]) -> Row:
    return {
        "method": "uncompressed" if options.retention == 1 else options.method,
        "retention": options.retention,
        "correct": sum(trial.correct for trial in trials),
        "accuracy": round(mean(float(trial.correct) for trial in trials), 4),
        "visual tokens": round(mean(trial.tokens for trial in trials)),
        "first token (s)": round(median(trial.first_token for trial in trials), 4),
        "total (s)": round(median(trial.total for trial in trials), 4),
    }


def _plot(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    whole, merged = rows[0], sorted(rows[1:], key=lambda row: row["retention"])
    columns = ("accuracy", "visual tokens", "first token (s)")
    for axes, column in zip(figure.subplots(1, 3), columns, strict=True):
        axes.axhline(whole[column], color="grey", linestyle="--", label="uncompressed")
        for method in dict.fromkeys(row["method"] for row in merged):
            line = [(row["retention"], row[column]) for row in merged if row["method"] == method]
            axes.plot(*zip(*line, strict=True), marker="o", label=method)
        axes.set(xlabel="retention", ylabel=column, ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)
