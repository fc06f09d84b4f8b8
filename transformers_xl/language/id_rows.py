"""Reading rows of token ids from a table's column or from an array."""

import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tables.reading import Row
from ..tables.report import ReadReport

USUAL_COLUMN = "input_ids"
SAMPLE_ROWS = 100
MAX_ID = 2**31 - 1
_IN_BRACKETS = re.compile(r"\s*\[[-\d\s,.]*\]\s*")
"""How JSON, pandas and NumPy write a list into a cell."""
_BARE = re.compile(r"[-\d\s,]*")
_INTEGER = re.compile(r"-?\d{1,18}(\.0*)?")


def spells_ids(rows: Iterable[Row], report: ReadReport) -> bool:
    """Whether the first cells are lists. A cell such as `4 8 15` is text, unless its column's name ends in ids."""
    cells = [
        cell for row in islice(rows, SAMPLE_ROWS) if (cell := row.values["text"]) is not None and str(cell).strip()
    ]
    if not cells or isinstance(cells[0], list):
        return bool(cells)
    forms = [_IN_BRACKETS, *[_BARE] * report.columns["text"].strip().casefold().endswith("ids")]
    return all(isinstance(cell, str) and any(form.fullmatch(cell) for form in forms) for cell in cells)


def as_ids(cell: object, place: str) -> NDArray[np.int32]:
    if isinstance(cell := "" if cell is None else cell, str):
        items = cell.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        if "..." in items:
            raise ValueError(f"{place} has '...' for most of its ids: NumPy shortened it. Save the table as Parquet.")
        cell = [int(item.partition(".")[0]) if _INTEGER.fullmatch(item) else item for item in items]
    if not isinstance(cell, list):
        raise ValueError(f"{place} must be a list of token ids, not {str(cell)[:40]!r}.")
    for item in cell:
        if type(item) is not int and not (type(item) is float and item.is_integer()):
            raise ValueError(f"{place} holds {str(item)[:40]!r}, but a row must be one text or a list of integers.")
    if cell and not 0 <= min(cell) <= max(cell) <= MAX_ID:
        raise ValueError(f"{place} holds the id {min(cell) if min(cell) < 0 else max(cell)}. Number the tokens from 0.")
    return np.array(cell, np.int32)


def load_array(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole, uncompressed .npy array of integers: {error}") from None
    return array
