"""CSV and TSV. Python's parser splits the records, and the header is looked for among those."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .columns import Columns, by_name, by_name_or_number, check_columns, number_in
from .files import DIALECTS, File
from .findings import Reading

HEADER_SEARCH_ROWS = 50
MAX_FIELD = 2**27
UNQUOTED = "unquoted-tab"


class Record(NamedTuple):
    number: int
    """From 1, as a spreadsheet shows it."""
    lines: range
    """Its lines in the file, from 0. A quoted cell may span several."""
    cells: list[str]


class StrayQuote(ValueError):
    """A quoted cell does not end, or text follows its closing mark."""


_START = Record(0, range(0), [])


def delimited_records(
    file: File, columns: Columns, optional: Columns, reading: Reading, header: bool | None, ragged: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's number and its cells by column. In a `ragged` file, cells beyond the last column are left out.

    Unless `header` says otherwise, a file has a header if a wanted column is found by its name.
    """
    dialect, head, first = _first_row(file, columns, optional, header)
    reading.has_header = bool(header) or (header is None and bool(by_name(first.cells, columns)))
    check_columns(f"{file}, row {first.number}", first.cells, columns, _later_header(head, columns))
    for position in by_name_or_number(first.cells, {**columns, **optional}).values() if reading.has_header else ():
        if first.cells[position] and first.cells.count(first.cells[position]) > 1:
            raise ValueError(f"{file}, row {first.number} has the column {first.cells[position]!r} twice.")
    names = [
        name if reading.has_header and first.cells.index(name) == position else f"column_{position + 1}"
        for position, name in enumerate(first.cells)
    ]

    above = first if reading.has_header else Record(first.number - 1, range(first.lines.start), [])
    if dialect == "tab" and file.dialect is None:
        dialect = _tab_dialect(file, above, first)
    reading.dialect, width = dialect, len(names)
    for number, _, cells in _records(file, dialect, above, strict=True):
        if not ragged and any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{file}, row {number} has {len(cells)} fields, and row {first.number} has {width}. "
                f"Put a text that contains {DIALECTS[dialect]!r} in double quotes."
            )
        repeats_header = reading.has_header and cells == first.cells  # As joined files do.
        if width == 1 or (any(cell.strip() for cell in cells) and not repeats_header):
            if 0 < len(cells) < width:
                reading.note("kept", "with its last cells missing, which count as empty", f"{file}, row {number}")
            cells += [""] * (width - len(cells))
            yield number, {name: cell.replace("\r\n", "\n") for name, cell in zip(names, cells, strict=False)}


def _records(file: File, dialect: str, above: Record = _START, strict: bool = False) -> Iterator[Record]:
    """The records that follow `above`. Unless the parser is `strict`, it takes a stray quotation mark for text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    delimiter, record = DIALECTS[dialect], above
    with file.open(newline="") as text:
        parser = csv.reader(
            islice(text, above.lines.stop, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if dialect == UNQUOTED else csv.QUOTE_MINIMAL,
            skipinitialspace=delimiter != "\t",
            strict=strict,
        )
        try:
            for cells in parser:
                record = Record(record.number + 1, range(record.lines.stop, above.lines.stop + parser.line_num), cells)
                yield record
        except csv.Error as error:
            raise StrayQuote(f"{file}, row {record.number + 1} has a stray quotation mark ({error}).") from None


def first_records(file: File, dialect: str) -> list[Record]:
    """The first records that hold more than delimiters."""
    filled = (record for record in _records(file, dialect) if "".join(record.cells).strip().strip(",\t;|"))
    return list(islice(filled, HEADER_SEARCH_ROWS))


def heads_by_dialect(file: File) -> dict[str, list[Record]]:
    """The start of a file in each dialect that it may have. The one that its suffix suggests comes first."""
    possible = [file.dialect] if file.dialect else ["comma" if file.format == ".csv" else "tab", *DIALECTS]
    heads = {dialect: head for dialect in dict.fromkeys(possible) if (head := first_records(file, dialect))}
    if not heads:
        raise ValueError(f"{file} is empty.")
    return heads


def _first_row(
    file: File, columns: Columns, optional: Columns, header: bool | None
) -> tuple[str, list[Record], Record]:
    """The dialect, the file's start in it, and the header or else the first row of data."""
    heads = heads_by_dialect(file)
    dialect, first = _likeliest_header(heads, columns, optional)
    if (header is False or not by_name(first.cells, columns)) and all(map(number_in, columns.values())):
        dialect = _evenest_dialect(file, heads)
        first = heads[dialect][0]
    elif header is False:
        raise ValueError(f"With --no-header, the columns of {file} must all be given by number.")
    return "tab" if dialect == UNQUOTED != file.dialect else dialect, heads[dialect], first


def _likeliest_header(heads: dict[str, list[Record]], columns: Columns, optional: Columns) -> tuple[str, Record]:
    """The first record with the most wanted names.

    A title is narrower than the header under it. Under a row that is as wide, one name alone is just a cell of data.
    """
    candidates = []
    for dialect, head in heads.items():
        widest = -1
        for record in head:
            width = max((position for position, cell in enumerate(record.cells) if cell.strip()), default=0)
            if width > widest or len(by_name(record.cells, {**columns, **optional})) > 1:
                candidates.append((dialect, record))
            widest = max(widest, width)

    def rank(candidate: tuple[str, Record]) -> tuple[int, int, bool, int]:
        dialect, (_, lines, cells) = candidate
        return len(by_name(cells, columns)), -lines.start, dialect != UNQUOTED, len(cells)

    return max(candidates, key=rank)


def _later_header(head: list[Record], columns: Columns) -> str:
    later = next((record for record in head[1:] if len(by_name(record.cells, columns)) == len(columns)), None)
    return f" If row {later.number} is the header, remove the rows above it." if later else ""


def _evenest_dialect(file: File, heads: dict[str, list[Record]]) -> str:
    """Without a header, it is the one that splits the greatest share of the records into equally many cells."""
    shares = {
        dialect: max(Counter(len(row.cells) for row in head if len(row.cells) > 1).values(), default=0) / len(head)
        for dialect, head in heads.items()
    }
    best = [dialect for dialect, share in shares.items() if share == max(shares.values())]
    if tabs := [dialect for dialect in best if DIALECTS[dialect] == "\t" and shares[dialect]]:
        return tabs[0]  # Running text has commas, but no tabs.
    if len(best) > 1 and shares[best[0]]:
        raise ValueError(f"{file} has no header, and two readings. Pass --dialect {best[0]} or --dialect {best[1]}.")
    return best[0]


def _tab_dialect(file: File, above: Record, first: Record) -> str:
    """Spreadsheets quote the cells of a tab-separated file, while data sets leave quotation marks as plain text.

    Two stray marks can pass for a quoted cell, which then swallows the rows between them, with their tabs.
    """
    try:
        rows = _records(file, "tab", above, strict=True)
        doubts = [row.number for row in rows if len(row.lines) > 1 and any("\t" in cell for cell in row.cells)]
        has_quoted_header = above is first and first_records(file, UNQUOTED)[0].cells[0].startswith('"')
        if not doubts or has_quoted_header:
            return "tab"
    except StrayQuote:
        pass
    for number, _, cells in _records(file, UNQUOTED, above):
        if len(cells) != len(first.cells) and any(cells):
            raise ValueError(
                f"{file}, row {number} has {len(cells)} fields, and row {first.number} has {len(first.cells)}. If its "
                f"quotation marks enclose cells, pass --dialect tab. If they are text, pass --dialect {UNQUOTED}."
            )
    return UNQUOTED
