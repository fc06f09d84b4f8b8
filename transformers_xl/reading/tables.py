"""Reading users' tables (CSV, TSV, JSON Lines, JSON, Parquet) with every value as text, and writing predictions."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from .files import format_of, json_records, open_text, read_json

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 50
MAX_FIELD = 2**27
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")

Columns = Mapping[str, Sequence[str]]
"""For each wanted field, the names that its column may have, in order of preference."""


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the row, for messages."""
    values: dict[str, str]


def read_table(path: Path, columns: Columns, optional: Columns | None = None, quoted: bool = True) -> list[Row]:
    """The wanted fields of each row that is not empty. Column names match in any letter case."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    kind = format_of(path)
    if kind in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV (UTF-8).")
    if kind in (".jsonl", ".ndjson", ".json", ".parquet"):
        records = _parquet(path) if kind == ".parquet" else _json(path)
        rows = [_from_record(f"{path}, row {n}", record, columns, optional or {}) for n, record in records if record]
    else:
        rows = list(_delimited(path, columns, optional or {}, quoted))
    rows = [row for row in rows if any(value.strip() for value in row.values.values())]
    if not rows:
        raise ValueError(f"{path} has no rows of data.")
    return rows


def _key(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def _match(header: Sequence[str], columns: Columns) -> dict[str, int]:
    """The position of each wanted field that the header has."""
    keys, found = [_key(name) for name in header], {}
    for field, names in columns.items():
        name = next((name for name in names if _key(name) in keys), None)
        if name is not None:
            found[field] = header.index(name) if name in header else keys.index(_key(name))
    return found


def _missing(place: str, header: Sequence[str], columns: Columns) -> ValueError:
    field = next(field for field in columns if field not in _match(header, columns))
    shown = ", ".join(repr(name[:40]) for name in header[:20])
    advice = f" Name it with --{field.replace('_', '-')}-column." if field in ("text", "text_pair", "label") else ""
    return ValueError(f"{place} has no column {columns[field][0]!r}; it has {shown}.{advice}")


def _from_record(place: str, record: Mapping[str, Any], columns: Columns, optional: Columns) -> Row:
    header, cells = list(record), list(record.values())
    found = _match(header, {**columns, **optional})
    if not found.keys() >= columns.keys():
        raise _missing(place, header, columns)
    values = {}
    for field, index in found.items():
        value = cells[index]
        if isinstance(value, (list, dict, bytes)):
            raise ValueError(f"{place}: {header[index]!r} must be one text or number, not a {type(value).__name__}.")
        values[field] = _as_text(value)
    return Row(place, values)


def _as_text(value: Any) -> str:
    """A column with gaps is often saved as floats, with NaN for a gap and 1.0 for the label 1."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parquet(path: Path) -> Iterable[tuple[int, dict[str, Any]]]:
    try:
        return enumerate(parquet.read_table(path).to_pylist(), start=1)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is truncated, corrupt or not Parquet: {error}") from None


def _json(path: Path) -> Iterable[tuple[int, dict[str, Any]]]:
    with open_text(path) as file:
        is_array = file.read(1024).lstrip().startswith("[")
    if not is_array:
        return json_records(path)
    records = read_json(path)
    if not all(isinstance(record, dict) for record in records):
        raise ValueError(f"{path} must be an array of JSON objects.")
    return enumerate(records, start=1)


def _delimited(path: Path, columns: Columns, optional: Columns, quoted: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    with open_text(path, newline="") as file:
        lines = list(file)
    first, delimiter, header = _header(path, lines, columns)
    found = _match(header, {**columns, **optional})
    for index in found.values():
        if header.count(header[index]) > 1:
            raise ValueError(f"{path}, row {first + 1} has the column {header[index]!r} twice.")
    for number, cells in _cells(path, lines, first + 1, delimiter, len(header), quoted):
        place = f"{path}, row {number}"
        if quoted and any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{place} has {len(cells)} fields, and the header {len(header)}. "
                f"Put a text that contains {delimiter!r} in double quotes."
            )
        if cells != header:  # Joined files repeat it.
            values = {field: cells[index] if index < len(cells) else "" for field, index in found.items()}
            yield Row(place, {field: value.replace("\r\n", "\n") for field, value in values.items()})


def _header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The line, the delimiter and the names of the header: the first line that has the wanted columns."""
    preferred = "\t" if format_of(path) in (".tsv", ".tab") else ","
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in islice(((n, line) for n, line in enumerate(lines) if line.strip()), HEADER_SEARCH_LINES)
        for delimiter in dict.fromkeys(chain(preferred, DELIMITERS))
    ]
    if not candidates:
        raise ValueError(f"{path} is empty.")
    number, delimiter, header = max(candidates, key=lambda c: (len(_match(c[2], columns)), -c[0], len(c[2])))
    if len(_match(header, columns)) < len(columns):
        raise _missing(f"{path}, row {number + 1}", header, columns)
    return number, delimiter, header


def _cells(
    path: Path, lines: list[str], first: int, delimiter: str, width: int, quoted: bool
) -> list[tuple[int, list[str]]]:
    """Each row's number, as a spreadsheet shows it, and its cells."""

    def parse(**dialect: Any) -> list[tuple[int, list[str]]]:
        rows: list[tuple[int, list[str]]] = []
        try:
            rows.extend(enumerate(csv.reader(lines[first:], delimiter=delimiter, **dialect), start=first + 1))
        except csv.Error as error:
            raise ValueError(f"{path}, row {first + len(rows) + 1} has a stray quotation mark ({error}).") from None
        return rows

    if delimiter != "\t":
        return parse(strict=True, skipinitialspace=True)
    # Spreadsheets quote the fields of a tab-separated file, while data sets leave quotation marks as plain text.
    plain = parse(quoting=csv.QUOTE_NONE)
    if not quoted:
        return plain
    plain_fits = all(len(cells) == width for _, cells in plain if any(cells))
    try:
        unquoted = parse(strict=True)
    except ValueError:
        if plain_fits:
            return plain
        raise
    return plain if plain_fits and len(unquoted) != len(plain) and width > 1 else unquoted


def write_table(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Write JSON Lines, JSON, TSV or CSV, by the suffix. Text that a spreadsheet would run gets an apostrophe."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".json":
            json.dump(records, file, ensure_ascii=False, indent=1)
        elif path.suffix.lower() in (".jsonl", ".ndjson"):
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        else:
            # Every text is quoted, so that no spreadsheet finds a formula behind a separator of its own locale.
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(records[0])
            writer.writerows(map(_inert, record.values()) for record in records)


def _inert(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
