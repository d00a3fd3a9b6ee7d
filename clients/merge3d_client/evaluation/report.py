"""The answers as a table, a CSV file, a plot and a verdict."""

import csv
import math
import sys
from importlib.util import find_spec
from statistics import mean, median
from typing import Any, NamedTuple

from merge3d.markdown import table
from merge3d_client.evaluation.intervals import difference, fewest_questions, share
from merge3d_client.evaluation.questions import Question

Row = dict[str, Any]
WHOLE, FEWER = "uncompressed", "fewer frames"
COLD = "cold first token (s)"


class Setting(NamedTuple):
    method: str
    retention: float


class Trial(NamedTuple):
    question: Question
    record: dict[str, Any]


def write(
    trials: dict[Setting, list[Trial]], colds: dict[Setting, list[float]], out: str, margin: float
) -> None:
    whole = trials[Setting(WHOLE, 1.0)]
    rows = [_row(setting, own, whole, colds[setting]) for setting, own in trials.items()]
    with open(f"{out}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    marked = sum(bool(trial.question.accept) for trial in whole)
    advice = verdict(rows, marked or len(whole), margin)
    print(table([_readable(row) for row in rows]), advice, sep="\n\n")
    if find_spec("matplotlib"):
        _plot(rows, f"{out}.png")
        print(f"Wrote {out}.csv, {out}.jsonl and {out}.png", file=sys.stderr)
    else:
        note = "For a plot, install the `plot` extra."
        print(f"Wrote {out}.csv and {out}.jsonl. {note}", file=sys.stderr)


def verdict(rows: list[Row], questions: int, margin: float) -> str:
    """The cheapest setting whose loss is shown to be within `margin`, a share of the questions."""
    whole, *others = rows
    cheaper = [
        r for r in others if r["visual tokens"] < whole["visual tokens"] or r["method"] != FEWER
    ]
    cheaper.sort(key=lambda row: (row["visual tokens"], -row["difference"]))
    limit, fewest = f"{100 * margin:g} points of {_measure(whole)}", fewest_questions(margin)
    for row in cheaper:
        if questions >= fewest and row["difference low"] >= -margin:
            return f"The cheapest setting that is shown to lose at most {limit}: {_name(row)}."
    opening = f"No setting is shown to lose at most {limit}: keep the uncompressed model."
    hopeful = [row for row in cheaper if row["difference"] > -margin]
    if not hopeful:
        advice = f" Showing that for any takes at least {fewest} questions." * (questions < fewest)
        return f"{opening} Each lost more on these {questions} questions.{advice}"

    def needed(row: Row) -> int:
        """An interval narrows with the root of the count."""
        narrowing = (row["difference"] - row["difference low"]) / (row["difference"] + margin)
        return max(fewest, questions + 1, math.ceil(questions * narrowing**2))

    nearest = min(hopeful, key=needed)
    return (
        f"{opening} If {_name(nearest)} goes on as on these {questions} questions, "
        f"showing it takes about {needed(nearest)} questions."
    )


def _name(row: Row) -> str:
    return f"{row['method']} at {row['retention']:g}"


def _measure(row: Row) -> str:
    return "agreement" if row["accuracy"] == "" else "accuracy"


def _row(setting: Setting, trials: list[Trial], whole: list[Trial], colds: list[float]) -> Row:
    """The difference is in accuracy, or with no accepted answers in agreement."""
    pairs = [
        (t.question, t.record["answer"], w.record["answer"])
        for t, w in zip(trials, whole, strict=True)
    ]
    scenes, same = [q.scene for q, _, _ in pairs], [q.agrees(a, b) for q, a, b in pairs]
    intervals = {"agreement": share(same, scenes)}
    if scored := [pair for pair in pairs if pair[0].accept]:
        scenes, marks = [q.scene for q, _, _ in scored], [q.is_correct(a) for q, a, _ in scored]
        intervals["accuracy"] = share(marks, scenes)
        intervals["difference"] = difference(marks, [q.is_correct(b) for q, _, b in scored], scenes)
    else:
        intervals["difference"] = difference(same, [True] * len(same), scenes)
    row = setting._asdict() | {"correct": sum(marks) if scored else "", "accuracy": ""}
    row["visual tokens"] = round(mean(trial.record["visual_tokens"] for trial in trials))
    for column, name in ("first token (s)", "first_token"), ("total (s)", "total"):
        row[column] = round(median(trial.record[name] for trial in trials), 4)
    row[COLD] = round(median(colds), 4) if colds else ""
    for name, interval in intervals.items():
        columns = name, f"{name} low", f"{name} high"
        row |= {column: round(x, 4) for column, x in zip(columns, interval, strict=True)}
    return row


def _readable(row: Row) -> Row:
    shown = {k: v for k, v in row.items() if v != "" and not k.endswith((" low", " high"))}
    for name in {"accuracy", "agreement", "difference"} & shown.keys():
        value, low, high = (100 * row[name + end] for end in ("", " low", " high"))
        shown[name] = f"{value:.1f}% ({low:.1f} to {high:.1f})"
    return shown | ({"agreement": "", "difference": ""} if row["method"] == WHOLE else {})


def _plot(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    whole, merged = rows[0], sorted(rows[1:], key=lambda row: row["retention"])
    columns = (_measure(whole), "visual tokens", "first token (s)")
    for axes, column in zip(figure.subplots(1, 3), columns, strict=True):
        axes.axhline(whole[column], color="grey", linestyle="--", label=WHOLE)
        for method in dict.fromkeys(row["method"] for row in merged):
            own = [row for row in merged if row["method"] == method]
            ratios = [row["retention"] for row in own]
            axes.plot(ratios, [row[column] for row in own], marker="o", label=method)
            if f"{column} low" in whole:
                ends = ([row[f"{column} {end}"] for row in own] for end in ("low", "high"))
                axes.fill_between(ratios, *ends, alpha=0.1)
        axes.set(xlabel="retention", ylabel=column, ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)
