"""A command's result as JSON or as readable tables."""

import json
import math
from collections.abc import Mapping
from typing import Any

MAX_CELL = 70


def as_json(result: Mapping[str, Any]) -> str:
    return json.dumps(_finite(result))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_cell(item)}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else " " for char in text)


def as_tables(result: Mapping[str, Any]) -> str:
    """Single values as two columns, and each list of records as a table of its own."""
    records = [
        value for value in result.values() if isinstance(value, list) and value and isinstance(value[0], Mapping)
    ]
    single = [[key, _cell(value)] for key, value in result.items() if value not in (None, [], {}, *records)]
    tables = [single] + [
        [list(rows[0]), *([_shortened(_cell(v)) for v in row.values()] for row in rows)] for rows in records
    ]
    return "\n\n".join(_aligned(table) for table in tables if table)


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_CELL else text[: MAX_CELL - 1] + "…"


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
