"""Rows of results as a Markdown table."""

from collections.abc import Mapping, Sequence


def table(rows: Sequence[Mapping[str, object]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines: list[Sequence[object]] = [names, ["---"] * len(names)]
    lines += ([row.get(name, "") for name in names] for row in rows)
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) and value < 1000 else str(value)
