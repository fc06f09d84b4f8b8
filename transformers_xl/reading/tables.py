"""Reading tables row by row: CSV, TSV, JSON Lines, a JSON array, Parquet, a `datasets.Dataset`, or rows in RAM."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow
from pyarrow import parquet

from .columns import Columns, as_text, by_name_or_number, check_columns
from .delimited import HEADER_SEARCH_ROWS, delimited_records
from .files import File, json_records
from .findings import Reading
from .objects import Rows

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
RECORD_FORMATS = (*JSON_FORMATS, ".parquet")
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
ARROW_BATCH = 1024

Records = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class HubSplit:
    name: str
    rows: Any
    """A `datasets.Dataset`."""

    def __str__(self) -> str:
        return self.name


Source = File | HubSplit | Rows


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the row, for messages."""
    values: dict[str, Any]
    """The wanted fields."""
    record: dict[str, Any]
    """All columns, as the file has them."""


def read_table(
    source: Source,
    columns: Columns,
    optional: Columns | None = None,
    *,
    reading: Reading | None = None,
    nested: Collection[str] = (),
    header: bool | None = None,
    ragged: bool = False,
) -> Iterator[Row]:
    """The rows of a table. Every wanted field is text, except that those in `nested` stay as they are."""
    reading, wanted = reading or Reading(), {**columns, **(optional or {})}
    if not isinstance(source, File) or source.format in RECORD_FORMATS:
        records = _typed_records(source, columns, reading)
    elif source.format in SPREADSHEETS:
        raise ValueError(f"{source} is a spreadsheet. Save it as CSV (UTF-8).")
    else:
        records = delimited_records(source, columns, optional or {}, reading, header, ragged)
    names: list[str] | None = None
    for number, record in records:
        if list(record) != names:  # JSON objects may differ in their keys.
            names = list(record)
            found = {field: names[index] for field, index in by_name_or_number(names, wanted).items()}
            reading.columns |= {field: found[field] for field in columns if field in found}
        place = f"{source}, row {number}"
        values = dict.fromkeys(columns, "") | {
            field: record[name] if field in nested else as_text(record[name], f"{place}: {name!r}")
            for field, name in found.items()
        }
        yield Row(place, values, record)
    if names is None:
        raise ValueError(f"{source} has no rows of data.")


def check_reading_options(files: Collection[File], encoding: str | None, dialect: str | None) -> None:
    """Refuse an option that none of a job's files would use."""
    if encoding and all(file.format in (".parquet", ".npy") for file in files):
        raise ValueError("--encoding has no effect without a text file. Leave it out.")
    if dialect and all(file.format in RECORD_FORMATS for file in files):
        raise ValueError("--dialect has no effect without a CSV or TSV file. Leave it out.")


def column_texts(file: File, column: str) -> Iterator[str]:
    """The cells of one column."""
    return (row.values["text"] for row in read_table(file, {"text": [column]}))


def _typed_records(source: Source, columns: Columns, reading: Reading) -> Records:
    if isinstance(source, HubSplit):
        batches = source.rows.with_format("arrow").iter(ARROW_BATCH)
        records = _arrow_records(source.rows.features.arrow_schema, batches, columns, reading)
    elif isinstance(source, File) and source.format == ".parquet":
        records = _parquet_records(source, columns, reading)
    else:
        objects = source.records() if isinstance(source, Rows) else (row for row in json_records(source) if row[1])
        records = ((number, reading.whole_characters(record, f"{source}, row {number}")) for number, record in objects)
    if head := list(islice(records, HEADER_SEARCH_ROWS)):
        keys = dict.fromkeys(key for _, record in head for key in record)
        check_columns(f"{source}, row {head[0][0]}", list(keys), columns)
    return chain(head, records)


def _parquet_records(source: File, columns: Columns, reading: Reading) -> Records:
    try:
        # Unbuffered, a whole group of rows is read at once, and that may be the whole file.
        with parquet.ParquetFile(source.path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(ARROW_BATCH, use_threads=False)
            yield from _arrow_records(file.schema_arrow, batches, columns, reading)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{source} is truncated, corrupt or not Parquet: {error}") from None


def _arrow_records(schema: Any, batches: Iterable[Any], columns: Columns, reading: Reading) -> Records:
    """`datasets` keeps the names of class ids in the schema."""
    reading.types = dict(zip(schema.names, schema.types, strict=True))
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    if (index := by_name_or_number(schema.names, columns).get("label")) is not None:
        feature = features.get(schema.names[index], {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        reading.classes = feature.get("names", ())
    return enumerate((record for batch in batches for record in batch.to_pylist()), start=1)
