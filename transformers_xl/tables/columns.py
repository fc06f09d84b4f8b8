"""Finding columns by name or number, and reading their cells as text or as lists."""

import ast
import json
import re
from collections.abc import Mapping, Sequence

Columns = Mapping[str, Sequence[str]]
"""For each wanted field, the names that its column may have, in order of preference. A name may be a number, from 1."""
FLAGS = {"text": "--text-column", "text_pair": "--text-pair-column", "label": "--label-column"}
_LIST_ITEM = re.compile(r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | [^\s,][^,]* """, re.VERBOSE)


def name_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def number_in(names: Sequence[str]) -> int | None:
    """A longer number, such as a year, is a name."""
    return next((int(name) for name in names if re.fullmatch("[0-9]{1,2}", name)), None)


def by_name(header: Sequence[str], columns: Columns) -> dict[str, int]:
    """The position of each wanted field that the header names, in any letter case."""
    keys, found = [name_key(name) for name in header], {}
    filled = [key for key in keys if key]
    numbers_are_names = filled == [str(index) for index in range(len(filled))]  # As pandas heads unnamed columns.
    for field, names in columns.items():
        usable = (name for name in names if numbers_are_names or number_in([name]) is None)
        if (name := next((name for name in usable if name_key(name) in keys), None)) is not None:
            found[field] = header.index(name) if name in header else keys.index(name_key(name))
    return found


def by_name_or_number(header: Sequence[str], columns: Columns) -> dict[str, int]:
    numbers = {field: number_in(names) or 0 for field, names in columns.items()}
    return {field: n - 1 for field, n in numbers.items() if 1 <= n <= len(header)} | by_name(header, columns)


def check_columns(place: str, header: Sequence[str], columns: Columns, advice: str = "") -> None:
    found = by_name_or_number(header, columns)
    if field := next((field for field in columns if field not in found), None):
        shown = ", ".join(repr(name[:40]) for name in header[:20])
        kind = field.partition(" ")[0]  # Several label columns are the fields `label 1`, `label 2` and so on.
        flag = f" Give {FLAGS[kind]} a name, or a number from 1." if kind in FLAGS else ""
        raise ValueError(f"{place} has no column {columns[field][0]!r}; it has {shown}.{flag}{advice}")
    if "label" in found and found["label"] in (found.get("text"), found.get("text_pair")):
        raise ValueError(f"{place}: {header[found['label']]!r} cannot be both the text and the label.")


def as_text(value: object, place: str) -> str:
    """A column with gaps is often saved as floats, with NaN for a gap and 1.0 for the label 1."""
    if isinstance(value, (list, dict, bytes)):
        is_list = isinstance(value, list)
        advice = " For several labels, use --task multi-label or token-classification." if is_list else ""
        raise ValueError(f"{place} must be one text or number, not a {type(value).__name__}.{advice}")
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_list(value: object, place: str) -> list[str] | None:
    """A list, or a cell that spells one as JSON, Python or NumPy write it. None for any other cell."""
    if isinstance(value, str) and (cell := value.strip())[:1] + cell[-1:] == "[]":
        try:
            value = json.loads(cell)
        except ValueError:
            value = _listed(cell[1:-1], place)
    return [as_text(item, f"{place}: each item") for item in value] if isinstance(value, list) else None


def _listed(items: str, place: str) -> list[str]:
    if re.fullmatch(r"[-\d\s.]*", items):
        return items.split()
    try:
        return [ast.literal_eval(item) if item[0] in "'\"" else item.strip() for item in _LIST_ITEM.findall(items)]
    except (ValueError, SyntaxError):
        raise ValueError(f"{place} has a list with a stray quotation mark.") from None
