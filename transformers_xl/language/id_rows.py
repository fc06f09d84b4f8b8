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
_IN_BRACKETS = re.compile(r"\s*\[[-\d\s,.]*\]\s*")
"""How JSON, pandas and NumPy write a list into a cell."""
_BARE = re.compile(r"[-\d\s,]*")


def spells_ids(rows: Iterable[Row], report: ReadReport) -> bool:
    """Whether the first cells are lists. A cell such as `4 8 15` is text, unless its column's name ends in ids."""
    cells = [
        cell for row in islice(rows, SAMPLE_ROWS) if (cell := row.values["text"]) is not None and str(cell).strip()
    ]
    if not cells or isinstance(cells[0], list):
        return bool(cells)
    forms = [_IN_BRACKETS, *[_BARE] * report.columns["text"].strip().casefold().endswith("ids")]
    return all(isinstance(cell, str) and any(form.fullmatch(cell) for form in forms) for cell in cells)


def load_array(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole, uncompressed .npy array of integers: {error}") from None
    return array
