"""Reading any table row by row: CSV, TSV, JSON, a workbook, Parquet, a `datasets.Dataset`, or rows in RAM."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from ..options.shared import FileOptions
from .columns import Columns, as_text, by_name_or_number, check_columns
from .files import KINDS, File
from .grids import HEADER_SEARCH_ROWS, grid_records
from .report import ReadReport

ARROW_BATCH = 1024
PANDAS_GAPS = ("NAType", "NaTType")
Records = Iterator[tuple[int, dict[str, Any]]]
"""Each row's number from 1, and its cells by column, as JSON would hold them."""


@dataclass(frozen=True)
class Rows:
    """A table that is a Python object: a `Dataset`, a DataFrame, or a list of rows or of texts."""

    name: str
    rows: Any
    unnamed: tuple[str, ...] = ()
    """The fields of a row whose cells have no names, if it has as many. A single field takes a whole row of texts."""

    def __post_init__(self) -> None:
        kind = type(self.rows).__name__
        if isinstance(self.rows, Mapping):
            advice = "Pass one split of a DatasetDict, or make a DataFrame of a dict of columns."
            raise ValueError(f"{self} is a {kind}, and not a list of rows. {advice}")
        if not isinstance(self.rows, Iterable) or isinstance(self.rows, (Iterator, Set, bytes)):
            raise ValueError(f"{self} must be a path, a DataFrame, a Dataset or a list, not a {kind}.")

    def __str__(self) -> str:
        return self.name

    def records(self) -> Records:
        rows = self._frame_rows() if hasattr(self.rows, "itertuples") else self.rows
        for number, row in enumerate(rows, start=1):
            as_dict = getattr(row, "_asdict", None) or getattr(row, "to_dict", None)  # A named tuple, or a Series.
            yield number, self._record(_plain(as_dict() if as_dict else row), number)

    def _frame_rows(self) -> Iterator[dict[str, Any]]:
        """An index that has a name is a column too. It comes last, so that the others keep their numbers."""
        frame, names = self.rows, list(map(str, self.rows.columns))
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{self} has the column {repeated[0]!r} twice.")
        levels = [name for name in frame.index.names if name is not None and str(name) not in names]
        columns = [*(column for _, column in frame.items()), *map(frame.index.get_level_values, levels)]
        return (dict(zip([*names, *levels], cells, strict=True)) for cells in zip(*columns, strict=True))

    def _record(self, row: object, number: int) -> dict[str, Any]:
        if isinstance(row, dict):
            return row
        if row is None or isinstance(row, (str, int, float)):
            return {"text": row}
        if not isinstance(row, list):
            raise ValueError(f"{self}, row {number} is a {type(row).__name__}. Each row must be a dict or a text.")
        if len(self.unnamed) == 1 and all(isinstance(cell, str) for cell in row):
            return {self.unnamed[0]: row}
        numbered = [f"column_{position + 1}" for position in range(len(row))]
        return dict(zip(self.unnamed if len(self.unnamed) == len(row) > 1 else numbered, row, strict=True))


def _plain(value: Any) -> Any:
    """Python's own types in place of NumPy's, pandas' and PyTorch's."""
    if type(value).__name__ in PANDAS_GAPS:
        return None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, Set)):
        return list(map(_plain, sorted(value, key=str) if isinstance(value, Set) else value))
    if hasattr(value, "tolist"):
        value = value.tolist()
        return _plain(value) if isinstance(value, list) else value
    return value


Source = File | Rows


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the row, for messages."""
    values: dict[str, Any]
    """The wanted fields that the row has. In JSON, rows may differ in that."""
    record: dict[str, Any]
    """All columns, as the table has them."""

    def text(self, field: str) -> str:
        return as_text(self.values.get(field), f"{self.place}: the {field}")


def source_of(table: Any, options: FileOptions, name: str = "", unnamed: tuple[str, ...] = ()) -> Source:
    """A path as a file that is written as the `options` say, and anything else as rows of this `name`."""
    if isinstance(table, (str, os.PathLike)):
        return File(Path(table), options.encoding, options.dialect, options.header)
    return Rows(name, table, unnamed)


def refuse_unread_options(options: FileOptions, sources: Collection[Source]) -> None:
    """Refuse an option that none of a job's files would use."""
    kinds = {KINDS.get(source.format, "text") for source in sources if isinstance(source, File)}
    if not kinds & {"delimited", "text", "json"}:
        options.refuse("without a text file", "encoding")
    if not kinds & {"delimited", "text"}:
        options.refuse("without a CSV or TSV file", "dialect")


def load_dataset(path: str, name: str | None = None, **options: Any) -> Any:
    """The splits of a data set, by their names."""
    import datasets  # It is slow to import, and files do without it.

    try:
        return datasets.load_dataset(path, name, **options)
    except Exception as error:  # Network and Hub errors come as many unrelated types.
        raise OSError(f"Could not load {path} from the Hub ({error}). Pass its files to use a local copy.") from error


def read_table(
    source: Source,
    columns: Columns,
    optional: Columns | None = None,
    report: ReadReport | None = None,
    ragged: bool = False,
) -> Iterator[Row]:
    """The rows of a table, which must have the `columns`. In a `ragged` file, a row may have too many cells."""
    report, wanted = report or ReadReport(), {**columns, **(optional or {})}
    if isinstance(source, File) and source.kind in ("delimited", "workbook", "text"):
        records = grid_records(source, columns, optional or {}, report, ragged)
    else:
        records = _named_records(source, columns, report)
    names: list[str] | None = None
    for number, record in records:
        if list(record) != names:
            names = list(record)
            found = {field: names[index] for field, index in by_name_or_number(names, wanted).items()}
            report.columns |= {field: found[field] for field in columns if field in found}
        yield Row(f"{source}, row {number}", {field: record[name] for field, name in found.items()}, record)


def _named_records(source: Source, columns: Columns, report: ReadReport) -> Records:
    if (batches := arrow_batches(source)) is not None:
        records = _arrow_records(source, batches, columns, report)
    else:
        objects = source.records() if isinstance(source, Rows) else _json_records(source)
        records = ((number, report.whole_characters(record, f"{source}, row {number}")) for number, record in objects)
    if head := list(islice(records, HEADER_SEARCH_ROWS)):
        keys = list(dict.fromkeys(key for _, record in head for key in record))
        number, first = head[0]
        lists = [key for key, cell in first.items() if isinstance(cell, list) and cell]
        advice = f" It is one JSON object, with the lists {lists}. Save each list of rows as a file."
        check_columns(f"{source}, row {number}", keys, columns, advice if lists and len(head) == 1 else "")
    return chain(head, records)


def _json_records(file: File) -> Records:
    """The objects of an array or of JSON Lines, each with its number or that of its line."""
    rows: Iterable[tuple[int, Any]]
    if file.document:
        if all(isinstance(value, dict) for value in file.document.values()):
            raise ValueError(f"{file} is one JSON object of objects, as pandas writes. Save it with orient='records'.")
        rows = [(1, file.document)]
    elif "".join(file.head).lstrip().startswith("["):
        rows = enumerate(file.json(), start=1)
    else:
        rows = ((number, file.parsed(line, number)) for number, line in enumerate(file.lines(), 1) if line.strip())
    for number, record in rows:
        if not isinstance(record, dict):
            raise ValueError(f"{file}, row {number} is not a JSON object. Each row must be one.")
        if record:
            yield number, record


def arrow_batches(source: Source) -> Iterator[Any] | None:
    """The rows as Arrow tables, if that is how they are stored. Arrow would skip the transform of a `Dataset`."""
    if isinstance(source, File):
        return _parquet_batches(source) if source.kind == "parquet" else None
    if not hasattr(source.rows, "cache_files") or source.rows.format["type"] == "custom":
        return None
    rows = source.rows.with_format("arrow")
    return (batch.replace_schema_metadata(rows.features.arrow_schema.metadata) for batch in rows.iter(ARROW_BATCH))


def _parquet_batches(source: File) -> Iterator[Any]:
    try:
        # Unbuffered, a whole group of rows is read at once, and that may be the whole file.
        with parquet.ParquetFile(source.path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(ARROW_BATCH, use_threads=False):
                yield pyarrow.Table.from_batches([batch]).replace_schema_metadata(file.schema_arrow.metadata)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{source} is truncated, corrupt or not Parquet: {error}") from None


def _arrow_records(source: Source, batches: Iterable[Any], columns: Columns, report: ReadReport) -> Records:
    done = 0
    for batch in batches:
        names = batch.column_names
        if not done and (index := by_name_or_number(names, columns).get("label")) is not None:
            report.classes = _class_names(batch.schema, names[index])
        cells = [_cells(batch.column(index), f"{source}: {name!r}") for index, name in enumerate(names)]
        for number, row in enumerate(zip(*cells, strict=True), start=done + 1):
            yield number, dict(zip(names, row, strict=True))
        done += len(batch)


def _class_names(schema: Any, column: str) -> list[str]:
    """`datasets` keeps the names of class ids in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(column, {})
    return list((feature[0] if isinstance(feature, list) else feature.get("feature", feature)).get("names", ()))


def _cells(column: Any, place: str) -> list[Any]:
    """What Python cannot hold, such as a date after 9999, becomes text."""
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError) as error:
        if pyarrow.types.is_nested(column.type):
            raise ValueError(f"{place} holds a value that Python cannot ({error}). Leave that column out.") from None
        return list(column.cast(pyarrow.string()).to_pylist())
