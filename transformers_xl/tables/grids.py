"""CSV, TSV and workbooks. A library splits the records, and the header is looked for among those."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from .columns import Columns, as_text, by_name, by_name_or_number, check_columns, name_key, number_in
from .files import DIALECTS, File
from .report import ReadReport
from .workbooks import sheet_rows, visible_sheets

HEADER_SEARCH_ROWS = 50
MAX_FIELD = 2**27
UNQUOTED = "unquoted-tab"
_FENCE = re.compile(r"```\w*")
_RULE = re.compile(r"[\s|]*([-=:]+[\s|,;+]+)+[-=:]+[\s|]*")
"""The line that Markdown, or a database's printout, draws under a header."""


class Record(NamedTuple):
    number: int
    """From 1, as a spreadsheet shows it."""
    lines: range
    """Its lines in the file, from 0. A quoted cell may span several."""
    cells: list[Any]
    """Texts, and in a workbook also numbers and dates."""


class StrayQuote(ValueError):
    """A quoted cell does not end, or text follows its closing mark."""


Heads = dict[str, list[Record]]
"""The first records of a file in each dialect that it may have, or of each sheet of a workbook."""
_START = Record(0, range(0), [])


def grid_records(
    file: File, columns: Columns, optional: Columns, report: ReadReport, ragged: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's number and its cells by column. In a `ragged` file, cells beyond the last column are left out.

    Unless the user says otherwise, a file has a header if a wanted column is found by its name.
    """
    form, head, first = _first_row(file, columns, optional)
    has_header = bool(by_name(first.cells, columns)) if file.header is None else file.header
    report.may_have_header = file.header is None and not has_header
    check_columns(f"{file}, row {first.number}", first.cells, columns, _later_header(head, columns))
    names = [f"column_{position + 1}" for position in range(len(first.cells))]
    if has_header:
        names = _header_names(f"{file}, row {first.number}", first.cells, {**columns, **optional})

    above = first if has_header else Record(first.number - 1, range(first.lines.start), [])
    tops, width = [record.cells for record in head if record.number <= above.number], len(names)
    if file.kind == "workbook":  # What stands beside the table is a note.
        sheet = islice(_sheet_records(file, form), above.number, None)
        records: Iterable[Record] = (record._replace(cells=record.cells[:width]) for record in sheet)
    else:
        if form == "tab" and not file.dialect:
            form = _tab_dialect(file, above, first)
        report.dialect, records = form, _records(file, form, file.lines(newline=""), above, strict=True)
    for number, _, cells in records:
        place = f"{file}, row {number}"
        if width > 1 and (not _joined(cells) or _repeats_top(cells, tops, place)):
            continue
        if not ragged and _joined(cells[width:]):
            raise ValueError(
                f"{place} has {len(cells)} fields, and row {first.number} has {width}. "
                f"Put a text that contains {DIALECTS[form]!r} in double quotes."
            )
        if 0 < len(cells) < width and report.dialect:
            if _FENCE.fullmatch(_joined(cells)):
                raise ValueError(f"{place} is a fence of Markdown. Save only the table inside it.")
            report.note("kept", "with its last cells missing, which count as empty", place)
        yield number, dict(zip(names, cells + [""] * width, strict=False))


def _header_names(place: str, header: list[str], wanted: Columns) -> list[str]:
    """A column that repeats the name of an earlier one is named by its number, unless that name is wanted."""
    for position in by_name_or_number(header, wanted).values():
        if header[position] and header.count(header[position]) > 1:
            raise ValueError(f"{place} has the column {header[position]!r} twice.")
    return [name if header.index(name) == index else f"column_{index + 1}" for index, name in enumerate(header)]


def _joined(cells: list[Any]) -> str:
    return "".join(map(str, cells)).strip()


def _repeats_top(cells: list[Any], tops: list[list[Any]], place: str) -> bool:
    """Whether a row is the header again, or a title above it, as in two files that were joined."""
    if cells in tops:
        return True
    if not tops or len(_joined(cells)) > 2 * len(_joined(tops[-1])):  # Most rows are too long to need a closer look.
        return False
    own, header = ([name_key(str(cell)) for cell in row] for row in (cells, tops[-1]))
    names = {name for name in header if len(name) > 1 and not name.isdecimal()}
    if own != header and len(names.intersection(own)) > max(1, len(names) // 2):
        raise ValueError(f"{place} is a second header, with other columns than the first. Join files that are alike.")
    return own == header


def _records(
    file: File, dialect: str, lines: Iterable[str], above: Record = _START, strict: bool = False
) -> Iterator[Record]:
    """The records that follow `above`. Unless the parser is `strict`, it takes a stray quotation mark for text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    record = above
    parser = csv.reader(
        (line.replace("\r\n", "\n") for line in islice(lines, above.lines.stop, None)),
        delimiter=DIALECTS[dialect],
        quoting=csv.QUOTE_NONE if dialect == UNQUOTED else csv.QUOTE_MINIMAL,
        skipinitialspace=DIALECTS[dialect] != "\t",
        strict=strict,
    )
    try:
        for cells in parser:
            record = Record(record.number + 1, range(record.lines.stop, above.lines.stop + parser.line_num), cells)
            yield record
    except csv.Error as error:
        raise StrayQuote(f"{file}, row {record.number + 1} has a stray quotation mark ({error}).") from None


def _sheet_records(file: File, name: str) -> Iterator[Record]:
    return (Record(index + 1, range(index, index + 1), cells) for index, cells in enumerate(sheet_rows(file, name)))


def _first_filled(records: Iterable[Record]) -> list[Record]:
    """The first records that hold more than delimiters, with their cells as text."""
    filled = islice((record for record in records if _joined(record.cells).strip(",\t;|")), HEADER_SEARCH_ROWS)
    return [record._replace(cells=[as_text(cell, "") for cell in record.cells]) for record in filled]


def tab_head(file: File) -> list[list[str]]:
    """The cells of the first filled lines, parted by tabs alone."""
    return [record.cells for record in _first_filled(_records(file, UNQUOTED, file.head))]


def _heads(file: File) -> Heads:
    """The dialect that the suffix suggests comes first."""
    if file.kind == "workbook":
        heads = {name: _first_filled(_sheet_records(file, name)) for name in visible_sheets(file)}
    else:
        possible = [file.dialect] if file.dialect else ["comma" if file.format == ".csv" else "tab", *DIALECTS]
        heads = {dialect: _first_filled(_records(file, dialect, file.head)) for dialect in dict.fromkeys(possible)}
    return {form: head for form, head in heads.items() if head}


def _first_row(file: File, columns: Columns, optional: Columns) -> tuple[str, list[Record], Record]:
    """The dialect or the sheet, the file's start in it, and the header or else the first row of data."""
    if not (heads := _heads(file)):
        raise ValueError(f"{file} is empty.")
    if file.kind == "workbook":
        heads = _sheet_with_the_table(file, heads, columns, optional)
    form, first = _likeliest_header(heads, columns, optional)
    if (file.header is False or not by_name(first.cells, columns)) and all(map(number_in, columns.values())):
        form = form if file.kind == "workbook" else _evenest_dialect(file, heads)
        first = heads[form][0]
    elif file.header is False:
        raise ValueError(f"With --no-header, the columns of {file} must all be given by number.")
    if file.kind == "workbook" or file.dialect:
        return form, heads[form], first
    _refuse_other_forms(file, DIALECTS[form], [record for record in heads[form] if record.number > first.number])
    return "tab" if form == UNQUOTED else form, heads[form], first  # Only the whole file shows if tabs are quoted.


def _sheet_with_the_table(file: File, heads: Heads, columns: Columns, optional: Columns) -> Heads:
    """The one sheet that has all the columns, or else the likeliest."""
    firsts = {name: _likeliest_header({name: head}, columns, optional)[1] for name, head in heads.items()}
    fitting = [name for name, first in firsts.items() if len(by_name_or_number(first.cells, columns)) == len(columns)]
    if len(fitting) > 1:
        raise ValueError(f"{file} has such a table in the sheets {fitting}. Hide the others, or save one alone.")
    name = fitting[0] if fitting else _likeliest_header(heads, columns, optional)[0]
    return {name: heads[name]}


def _refuse_other_forms(file: File, delimiter: str, rows: list[Record]) -> None:
    """Read as CSV, these forms would leave their marks in the texts and labels."""
    lines = [delimiter.join(record.cells) for record in rows]
    if lines and _RULE.fullmatch(lines[0]):
        raise ValueError(
            f"{file}, row {rows[0].number} is a line under the header, as in Markdown or a database's printout. "
            "Save the table as CSV. If that row is data, name the separator with --dialect."
        )
    enclosed = re.compile(rf"(^|[{delimiter}])'[^']*(('|\\)'[^']*)*'([{delimiter}]|$)")
    if len(lines) > 1 and len(rows[0].cells) > 1 and all(map(enclosed.search, lines)):
        raise ValueError(
            f"{file} encloses its cells in apostrophes, where CSV has double quotes. Save it with those. If the "
            "apostrophes are part of the text, name the separator with --dialect."
        )


def _likeliest_header(heads: Heads, columns: Columns, optional: Columns) -> tuple[str, Record]:
    """The first record with the most wanted names.

    A title is narrower than the header under it. Under a row that is as wide, one name alone is just a cell of data.
    """
    candidates = []
    for form, head in heads.items():
        widest = -1
        for record in head:
            width = max((position for position, cell in enumerate(record.cells) if cell.strip()), default=0)
            if width > widest or len(by_name(record.cells, {**columns, **optional})) > 1:
                candidates.append((form, record))
            widest = max(widest, width)

    def rank(candidate: tuple[str, Record]) -> tuple[int, int, bool, int]:
        form, (_, lines, cells) = candidate
        return len(by_name(cells, columns)), -lines.start, form != UNQUOTED, len(cells)

    return max(candidates, key=rank)


def is_table(file: File, columns: Columns, optional: Columns) -> bool:
    """Whether a file that could also be running text has a column `text`. Every job asks this one function.

    A line of prose, such as "Text, images and sound", may look like a header.
    """
    if file.kind == "json":
        return any(f'"{name_key(name)}"' in "".join(file.head).casefold() for name in columns["text"])
    if file.kind != "text" or file.header:
        return True
    if number_in(columns["text"]) and any(len(cells) > 1 for cells in tab_head(file)[:1]):
        return True
    if file.header is False or not (heads := _heads(file)):
        return False
    dialect, header = _likeliest_header(heads, columns, optional)
    if "text" not in (names := by_name(header.cells, {**columns, **optional})) or len(header.cells) < 2:
        return False
    widths = [len(record.cells) for record in heads[dialect] if record.number > header.number]
    is_spaced = DIALECTS[dialect] != "\t" and re.search(rf"[{DIALECTS[dialect]}]\s", file.head[header.lines.start])
    is_even = set(widths) == {len(header.cells)}
    if len(names) > 1 or (not is_spaced and (is_even or header is heads[dialect][0])):
        return True
    if widths.count(len(header.cells)) > max(1, len(widths) / 2):
        raise ValueError(f"{file} may be a table, or a text on each line. Pass --header or --no-header.")
    return False


def _later_header(head: list[Record], columns: Columns) -> str:
    later = next((record for record in head[1:] if len(by_name(record.cells, columns)) == len(columns)), None)
    return f" If row {later.number} is the header, remove the rows above it." if later else ""


def _evenest_dialect(file: File, heads: Heads) -> str:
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
        rows = _records(file, "tab", file.lines(newline=""), above, strict=True)
        doubts = [row.number for row in rows if len(row.lines) > 1 and any("\t" in cell for cell in row.cells)]
        if not doubts or (above is first and tab_head(file)[0][0].startswith('"')):  # Even its header is quoted.
            return "tab"
    except StrayQuote:
        pass
    for number, _, cells in _records(file, UNQUOTED, file.lines(newline=""), above):
        if len(cells) != len(first.cells) and any(cells):
            raise ValueError(
                f"{file}, row {number} has {len(cells)} fields, and row {first.number} has {len(first.cells)}. If its "
                f"quotation marks enclose cells, pass --dialect tab. If they are text, pass --dialect {UNQUOTED}."
            )
    return UNQUOTED
