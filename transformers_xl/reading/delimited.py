"""CSV and TSV: finding the separator and the header, and reading row by row."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .columns import Columns, by_name, by_name_or_number, check_columns, number_in
from .files import format_of, open_text
from .findings import Reading

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 50
MAX_FIELD = 2**27

Lines = list[tuple[int, list[str]]]
"""The index and the cells of each line that has any."""


def delimited_records(
    path: Path, columns: Columns, optional: Columns, reading: Reading, header: bool | None, quoted: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's number, as a spreadsheet shows it, and its cells by column.

    Unless `header` says otherwise, a file has a header if a wanted column is found by its name.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    lines = first_lines(path)
    index, delimiter, cells = _likeliest_header(lines, columns, optional)
    is_named = header is not False and bool(by_name(cells, columns))
    if not is_named and all(number_in(names) is not None for names in columns.values()):
        delimiter = max(lines, key=lambda delimiter: _evenness(lines[delimiter]))
        index, cells = lines[delimiter][0]
    reading.has_header = is_named or bool(header)
    check_columns(f"{path}, row {index + 1}", cells, columns, _later_header(lines[delimiter], columns))
    for position in by_name_or_number(cells, {**columns, **optional}).values() if reading.has_header else ():
        if cells[position] and cells.count(cells[position]) > 1:
            raise ValueError(f"{path}, row {index + 1} has the column {cells[position]!r} twice.")
    names = [
        name if reading.has_header and cells.index(name) == position else f"column_{position + 1}"
        for position, name in enumerate(cells)
    ]

    first, width = index + reading.has_header, len(names)
    for number, row in _rows(path, first, _dialect(path, first, delimiter, width, quoted)):
        if quoted and any(cell.strip() for cell in row[width:]):
            raise ValueError(
                f"{path}, row {number} has {len(row)} fields, and row {index + 1} has {width}. "
                f"Put a text that contains {delimiter!r} in double quotes."
            )
        repeats_header = reading.has_header and row == cells  # As joined files do.
        if width == 1 or (any(cell.strip() for cell in row) and not repeats_header):
            row += [""] * (width - len(row))
            yield number, {name: cell.replace("\r\n", "\n") for name, cell in zip(names, row, strict=False)}


def first_lines(path: Path) -> dict[str, Lines]:
    """The start of a file as each delimiter splits it. The one that the suffix suggests comes first."""
    with open_text(path, newline="") as file:
        filled = ((index, line) for index, line in enumerate(file) if line.strip().strip(DELIMITERS))
        lines = list(islice(filled, HEADER_SEARCH_LINES))
    if not lines:
        raise ValueError(f"{path} is empty.")
    return {
        delimiter: [(n, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) for n, line in lines]
        for delimiter in ("," if format_of(path) == ".csv" else "\t") + DELIMITERS
    }


def _likeliest_header(lines: dict[str, Lines], columns: Columns, optional: Columns) -> tuple[int, str, list[str]]:
    """The first line with the most wanted names.

    A title is narrower than the header under it. Under a line that is as wide, one name alone is just a cell of data.
    """
    candidates = []
    for delimiter, rows in lines.items():
        widest = -1
        for index, cells in rows:
            width = max((position for position, cell in enumerate(cells) if cell.strip()), default=0)
            if width > widest or len(by_name(cells, {**columns, **optional})) > 1:
                candidates.append((index, delimiter, cells))
            widest = max(widest, width)
    return max(candidates, key=lambda line: (len(by_name(line[2], columns)), -line[0], len(line[2])))


def _later_header(rows: Lines, columns: Columns) -> str:
    later = next((index for index, cells in rows[1:] if len(by_name(cells, columns)) == len(columns)), None)
    return "" if later is None else f" If row {later + 1} is the header, remove the rows above it."


def _evenness(rows: Lines) -> int:
    """How many lines fall into the same number of cells, more than one."""
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _rows(path: Path, first: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    number = first
    with open_text(path, newline="") as file:
        try:
            for number, cells in enumerate(csv.reader(islice(file, first, None), **dialect), start=first + 1):
                yield number, cells
        except csv.Error as error:
            raise ValueError(f"{path}, row {number + 1} has a stray quotation mark ({error}).") from None


def _dialect(path: Path, first: int, delimiter: str, width: int, quoted: bool) -> dict[str, Any]:
    """Spreadsheets quote the fields of a tab-separated file, while data sets leave quotation marks as plain text."""
    if delimiter != "\t":
        return {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
    plain, strict = {"delimiter": delimiter, "quoting": csv.QUOTE_NONE}, {"delimiter": delimiter, "strict": True}
    if not quoted:
        return plain
    fits = Counter(len(cells) == width or not any(cells) for _, cells in _rows(path, first, plain))
    if fits[False]:
        return strict
    try:
        joins_lines = sum(1 for _ in _rows(path, first, strict)) != fits.total()
    except ValueError:
        return plain
    return plain if joins_lines and width > 1 else strict
