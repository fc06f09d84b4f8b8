"""Writing a table of any length, in the format that its suffix names."""

import csv
import json
import math
import pickle
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow
from pyarrow import parquet

Record = Mapping[str, Any]
SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".ndjson", ".txt", "")
"""The last two mean CSV."""
CHUNK = 4096
SPACED_LISTS = ("words", "tags")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")


def check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} cannot be written. Give it one of the suffixes {', '.join(SUFFIXES[:5])}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is no ordinary file, so it cannot be the output file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def write_table(path: Path, records: Iterable[Record], quoted: bool = True) -> None:
    """The file appears only when it is whole. Text that a spreadsheet would run gets an apostrophe in CSV and TSV."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        draft, suffix = Path(folder, "table"), path.suffix.lower()
        if suffix == ".parquet":
            _write_parquet(draft, records)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            _write_json(draft, records, is_array=suffix == ".json")
        else:
            _write_delimited(draft, records, "\t" if suffix == ".tsv" else ",", quoted)
        if path.exists():  # The file that is replaced may have been private.
            shutil.copymode(path, draft)
        draft.replace(path.resolve())


def plain(value: object) -> Any:
    """A value that JSON can hold. Parquet also has NaN, dates and decimals."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (str, int)) else str(value)


def _write_json(path: Path, records: Iterable[Record], is_array: bool) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("[\n" * is_array)
        for index, record in enumerate(records):
            file.write(("," * is_array + "\n") * (index > 0) + json.dumps(plain(record), ensure_ascii=False))
        file.write("\n" + "]\n" * is_array)


class _Spool:
    """Records on disk. A header or a schema comes first in its file, but only the last record settles it."""

    def __init__(self, path: Path, records: Iterable[Record]) -> None:
        self.path, self.chunks, remaining = path, 0, iter(records)
        self.columns: dict[str, None] = {}
        with path.open("wb") as file:
            while chunk := list(islice(remaining, CHUNK)):
                self.columns |= dict.fromkeys(chain.from_iterable(chunk))
                pickle.dump(chunk, file)
                self.chunks += 1

    def __iter__(self) -> Iterator[list[Record]]:
        with self.path.open("rb") as file:
            yield from (pickle.load(file) for _ in range(self.chunks))


def _write_delimited(path: Path, records: Iterable[Record], delimiter: str, quoted: bool) -> None:
    spool = _Spool(path.with_name("spool"), (dict(_cells(plain(record))) for record in records))
    with path.open("w", encoding="utf-8", newline="") as file:
        # Every text is quoted, so that no spreadsheet finds a formula behind a separator of its own locale.
        style: dict[str, Any] = {"quoting": csv.QUOTE_NONNUMERIC} if quoted else {"lineterminator": "\n"}
        writer = csv.writer(file, delimiter=delimiter, **style)
        writer.writerow(map(_inert, spool.columns))
        writer.writerows([_inert(record.get(name)) for name in spool.columns] for chunk in spool for record in chunk)


def _cells(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An object gets a column for each of its keys, and a list is one cell."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            spaced = name in SPACED_LISTS
            yield prefix + name, " ".join(map(str, value)) if spaced else json.dumps(value, ensure_ascii=False)
        else:
            yield prefix + name, value


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _write_parquet(path: Path, records: Iterable[Record]) -> None:
    spool = _Spool(path.with_name("spool"), records)
    types: dict[str, Any] = dict.fromkeys(spool.columns, pyarrow.null())
    mixed: set[str] = set()
    for chunk in spool:
        for name in types.keys() - mixed:
            try:
                kinds = types[name], pyarrow.array([record.get(name) for record in chunk]).type
                schemas = [pyarrow.schema({name: kind}) for kind in kinds]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError):  # A column of JSON may hold numbers and text.
                types[name] = pyarrow.string()
                mixed.add(name)

    def cell(record: Record, name: str) -> object:
        return str(record[name]) if name in mixed and record.get(name) is not None else record.get(name)

    with parquet.ParquetWriter(path, schema := pyarrow.schema(types)) as writer:
        for chunk in spool:
            writer.write_table(pyarrow.table({name: [cell(row, name) for row in chunk] for name in types}, schema))
