"""Tables that are Python objects: a DataFrame, or a list of rows or of texts."""

from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass
from typing import Any

from .files import PathLike

Table = PathLike | Iterable[Any]
"""A file, a pandas DataFrame, a `datasets.Dataset` or a list."""
PANDAS_GAPS = ("NAType", "NaTType")


@dataclass(frozen=True)
class Rows:
    name: str
    """The argument that it was given as, for messages."""
    rows: Any
    has_pairs: bool = False
    """Whether a row of two cells without names is a pair of texts."""
    has_words: bool = False
    """Whether a row that is a list of strings is the words of a sentence."""

    def __post_init__(self) -> None:
        kind = type(self.rows).__name__
        if isinstance(self.rows, Mapping):
            advice = "Pass one split of a DatasetDict, or make a DataFrame of a dict of columns."
            raise ValueError(f"{self} is a {kind}, and not a list of rows. {advice}")
        if not isinstance(self.rows, Sized) or isinstance(self.rows, (Set, bytes)):
            raise ValueError(f"{self} must be a path, a DataFrame, a Dataset or a list, not a {kind}.")

    def __str__(self) -> str:
        return self.name

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's number from 1, and its cells as JSON would hold them."""
        rows = self._frame_rows() if hasattr(self.rows, "itertuples") else self.rows
        for number, row in enumerate(rows, start=1):
            as_dict = getattr(row, "_asdict", None) or getattr(row, "to_dict", None)  # A named tuple, or a Series.
            yield number, self._record(_plain(as_dict() if as_dict else row), number)

    def _frame_rows(self) -> Iterator[dict[str, Any]]:
        """An index that has a name is a column too. It comes last, so that the others keep their numbers."""
        frame, names = self.rows, list(map(str, self.rows.columns))
        for name in (name for name in names if names.count(name) > 1):
            raise ValueError(f"{self} has the column {name!r} twice.")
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
        if self.has_words and all(isinstance(cell, str) for cell in row):
            return {"words": row}
        if self.has_pairs and len(row) == 2:
            return {"text": row[0], "text_pair": row[1]}
        return {f"column_{position}": cell for position, cell in enumerate(row, start=1)}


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
