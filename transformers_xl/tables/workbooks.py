"""The sheets of an Excel workbook, as rows of cells."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from .files import File


def visible_sheets(file: File) -> list[str]:
    with _opened(file) as workbook:
        return [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def sheet_rows(file: File, name: str) -> Iterator[list[Any]]:
    """Texts, numbers and dates, down to the last filled row. A formula has the value that was last computed."""
    from openpyxl.utils.escape import unescape

    with _opened(file) as workbook:
        workbook[name].reset_dimensions()  # Some programs state a wrong size.
        empty_rows = 0
        for row in workbook[name].iter_rows(values_only=True):
            cells = [unescape(cell or "") if isinstance(cell, str | None) else cell for cell in row]
            if any(str(cell).strip() for cell in cells):
                yield from ([] for _ in range(empty_rows))
                yield cells
                empty_rows = 0
            else:
                empty_rows += 1


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    """A sheet is parsed only as its rows are read, so its damage shows inside the block."""
    import openpyxl  # It is slow to import, and most jobs do without it.

    if file.path.suffix.lower() not in (".xlsx", ".xlsm"):
        raise ValueError(f"{file} is a spreadsheet that cannot be read. Save it as .xlsx, or as CSV (UTF-8).")
    with file.path.open("rb") as content:
        try:
            with closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as workbook:
                yield workbook
        except Exception as error:  # The zip and XML parsers have many unrelated types.
            raise ValueError(f"{file} is truncated or corrupt, has a password, or is no workbook: {error}") from None
