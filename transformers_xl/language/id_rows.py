"""Reading rows of token ids from a table's column or from an array."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..reading.files import File, json_records
from ..reading.tables import JSON_FORMATS, read_table

Ids = NDArray[np.int32]
USUAL_COLUMN = "input_ids"
SAMPLE_ROWS = 100
MAX_ID = 2**31 - 1
_IN_BRACKETS = re.compile(r"\s*\[[-\d\s,.]*\]\s*")
"""How JSON, pandas and NumPy write a list into a cell."""
_BARE = re.compile(r"[-\d\s,]*")
_INTEGER = re.compile(r"-?\d{1,18}(\.0*)?")


@dataclass(frozen=True)
class IdColumn:
    """The `column` of a `File` or a data set. A table without the default column `text` may have `input_ids`."""

    table: Any
    name: str
    column: str

    def holds_ids(self) -> bool:
        """Whether the first cells are lists. A cell such as `4 8 15` is text, unless its column's name ends in ids."""
        try:
            cells = [(name, cell) for _, name, cell in islice(self._cells(), SAMPLE_ROWS) if not _is_blank(cell)]
        except ValueError:  # Whatever it holds, reading it as text names the cause, with advice for text.
            return False
        return any(isinstance(cell, list) for _, cell in cells[:1]) or (
            bool(cells) and all(_spells_ids(name, cell) for name, cell in cells)
        )

    def rows(self) -> Iterator[Ids]:
        return (_as_ids(cell, place) for place, _, cell in self._cells() if not _is_blank(cell))

    def _cells(self) -> Iterator[tuple[str, str, object]]:
        """The place of each, the name of its column, and its value."""
        names = [self.column, USUAL_COLUMN] if self.column == "text" else [self.column]
        if isinstance(self.table, File) and self.table.format not in JSON_FORMATS:
            for row in read_table(self.table, {"text": names}, nested=["text"]):
                name = next((name for name, cell in row.record.items() if cell is row.values["text"]), self.column)
                yield row.place, name, row.values["text"]
            return
        for number, record in json_records(self.table) if isinstance(self.table, File) else enumerate(self.table, 1):
            yield f"{self.name}, row {number}", *_field(record, names, f"{self.name}, row {number}")


def _field(record: Mapping[str, Any], names: list[str], place: str) -> tuple[str, object]:
    by_name = {name.casefold(): value for name, value in record.items()}
    for name in names:
        if name.casefold() in by_name:
            cell = record.get(name, by_name[name.casefold()])
            return name, cell.tolist() if hasattr(cell, "tolist") else cell
    raise ValueError(f"{place} has no field {names[0]!r}. Its fields are {list(record)}; name one with --text-column.")


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _spells_ids(column: str, cell: object) -> bool:
    if not isinstance(cell, str):
        return False
    return bool(_IN_BRACKETS.fullmatch(cell) or (column.strip().casefold().endswith("ids") and _BARE.fullmatch(cell)))


def _as_ids(cell: object, place: str) -> Ids:
    if isinstance(cell, str):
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


def rows_of_array(path: Path) -> Iterator[Ids]:
    return (_as_ids(row.tolist(), f"{path}, row {number}") for number, row in enumerate(load_array(path), start=1))
