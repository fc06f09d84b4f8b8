"""A command's result as readable tables."""

import re
from collections.abc import Mapping
from typing import Any

from ..files.display import printable

MAX_CELL = 70


def _cell(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_cell(item)}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    text = f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
    return printable(re.sub(r"[\t\n]", " ", text))


def as_tables(result: Mapping[str, Any]) -> str:
    """Single values as two columns, and each list of records or matrix as a table of its own."""
    single, tables = [], []
    for key, value in result.items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, Mapping):
            names = list(dict.fromkeys(name for row in value for name in row))
            tables.append([names, *([row.get(name) for name in names] for row in value)])
        elif isinstance(first, list) and key.endswith("confusion_matrix"):
            labels = [row["label"] for row in result[key.replace("confusion_matrix", "per_class")]]
            rows = ([label, *row] for label, row in zip(labels, value, strict=True))
            tables.append([[key.replace("confusion_matrix", "true \\ predicted"), *labels], *rows])
        elif value not in (None, [], {}):
            single.append([key, _cell(value)])
    shortened = [[[_shortened(_cell(cell)) for cell in row] for row in table] for table in tables]
    return "\n\n".join(_aligned(table) for table in (single, *shortened) if table)


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_CELL else text[: MAX_CELL - 1] + "…"


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
