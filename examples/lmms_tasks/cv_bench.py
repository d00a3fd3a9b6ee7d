"""lmms-eval's hooks for vgllm_cv_bench. The prompt's wording is what the weights were tested on."""

import re
from statistics import fmean
from typing import Any

WEIGHTS = {"ADE20K": 0.25, "COCO": 0.25, "Omni3D": 0.5}  # the two 2D sources, and the 3D one


def visuals(doc: dict[str, Any]) -> list[Any]:
    return [doc["image"].convert("RGB")]


def prompt(doc: dict[str, Any]) -> str:
    options = "".join(
        f"{letter}. {x}\n" for letter, x in zip("ABCDEF", doc["choices"], strict=False)
    )
    return (
        f"These are frames of a video.\n{doc['question']}\nOptions:\n{options}"
        "Answer with the option's letter from the given choices directly."
    )


def mark(doc: dict[str, Any], results: list[str]) -> dict[str, tuple[str, bool]]:
    letters = re.findall(r"\b[A-F]\b", results[0])
    return {"accuracy": (doc["source"], letters[:1] == [doc["answer"].strip("()")])}


def combined(marks: list[tuple[str, bool]]) -> float:
    sources = {source for source, _ in marks}  # a run with --limit may not reach all three
    means = [fmean(right for source, right in marks if source == each) for each in sources]
    return fmean(means, [WEIGHTS[source] for source in sources])
