"""Writing a table of any length, in the format that its suffix names."""

import csv
import json
import math
import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow
from pyarrow import parquet

from ..files.saving import replacing

Record = Mapping[str, Any]
SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".ndjson", ".txt", "")
"""The last two mean CSV."""
CHUNK = 4096
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")


def check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} cannot be written. Give it one of the suffixes {', '.join(SUFFIXES[:5])}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is no ordinary file, so it cannot be the output file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def write_table(
    path: Path, records: Iterable[Record], quoted: bool = True, arrow: Any = None, spaced: Collection[str] = ()
) -> None:
    """The file appears only when it is whole. Text that a spreadsheet would run gets an apostrophe in CSV and TSV.

    Args:
        arrow: The records' first columns as Arrow tables, if they were read from such. Parquet gets those unchanged.
        spaced: The lists that CSV and TSV join by spaces. Any other is written as JSON.
    """
    folder, suffix = path.resolve().parent, path.suffix.lower()
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, TemporaryFile(dir=folder) as scratch:  # The usual folder for those may be in RAM.
        if suffix == ".parquet":
            _write_parquet(draft, _Spool(scratch, records), arrow)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            _write_json(draft, records, is_array=suffix == ".json")
        else:
            spool = _Spool(scratch, (dict(_cells(plain(record), spaced)) for record in records))
            _write_delimited(draft, spool, "\t" if suffix == ".tsv" else ",", quoted)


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
        opening, separator, closing = ("[\n", ",\n", "\n]\n") if is_array else ("", "\n", "\n")
        file.write(opening)
        for index, record in enumerate(records):
            file.write((separator if index else "") + json.dumps(plain(record), ensure_ascii=False))
        file.write(closing)


class _Spool:
    """Records on disk. A header or a schema comes first in its file, but only the last record settles it."""

    def __init__(self, file: IO[bytes], records: Iterable[Record]) -> None:
        self.file, self.chunks, remaining = file, 0, iter(records)
        self.columns: dict[str, None] = {}
        while chunk := list(islice(remaining, CHUNK)):
            self.columns |= dict.fromkeys(chain.from_iterable(chunk))
            pickle.dump(chunk, file)
            self.chunks += 1

    def __iter__(self) -> Iterator[list[Record]]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.chunks))


def _write_delimited(path: Path, spool: _Spool, delimiter: str, quoted: bool) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # Every text is quoted, so that no spreadsheet finds a formula behind a separator of its own locale.
        style: dict[str, Any] = {"quoting": csv.QUOTE_NONNUMERIC} if quoted else {"lineterminator": "\n"}
        writer = csv.writer(file, delimiter=delimiter, **style)
        writer.writerow(map(_inert, spool.columns))
        writer.writerows([_inert(record.get(name)) for name in spool.columns] for chunk in spool for record in chunk)


def _cells(record: Record, spaced: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An object gets a column for each of its keys, and a list is one cell."""
    for name, value in record.items():
        if isinstance(value, dict) and value:
            yield from _cells(value, spaced, f"{prefix}{name}.")
        elif isinstance(value, (list, dict)):
            yield prefix + name, " ".join(map(str, value)) if name in spaced else json.dumps(value, ensure_ascii=False)
        else:
            yield prefix + name, value


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _write_parquet(path: Path, spool: _Spool, arrow: Iterator[Any] | None) -> None:
    first = next(arrow) if arrow else pyarrow.table({})
    kept, added = list(spool.columns)[: first.num_columns], list(spool.columns)[first.num_columns :]
    types = dict.fromkeys(added, pyarrow.null())
    for chunk in spool:
        types = {name: _widened(kind, [row.get(name) for row in chunk]) for name, kind in types.items()}
    as_text = {name for name, kind in types.items() if kind is None or _has_empty_struct(kind)}
    types |= dict.fromkeys(as_text, pyarrow.string())

    def cell(value: object, name: str) -> object:
        is_verbatim = name not in as_text or value is None or isinstance(value, str)
        return value if is_verbatim else json.dumps(plain(value), ensure_ascii=False)

    rows = chain.from_iterable(spool)
    batches = ((own.columns, list(islice(rows, len(own)))) for own in chain([first], arrow or ()))
    schema = pyarrow.schema([*zip(kept, first.schema.types, strict=True), *types.items()])
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for columns, chunk in batches if arrow else (([], chunk) for chunk in spool):
            own = [pyarrow.array([cell(row.get(name), name) for row in chunk], types[name]) for name in added]
            writer.write_table(pyarrow.table([*columns, *own], schema=schema))


def _widened(kind: Any, values: list[object]) -> Any:
    """The Arrow type that also holds these values. None if there is none: JSON may mix numbers and text."""
    try:
        schemas = [pyarrow.schema({"": own}) for own in (kind, pyarrow.array(values).type) if kind is not None]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0] if schemas else None
    except (pyarrow.ArrowException, OverflowError):
        return None


def _has_empty_struct(kind: Any) -> bool:
    """Parquet cannot store JSON's `{}`."""
    return kind == pyarrow.struct([]) or any(_has_empty_struct(kind.field(i).type) for i in range(kind.num_fields))
