"""Where a corpus comes from: files, folders and tables, or a `datasets` object."""

import filecmp
import glob
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

from ..reading.files import File, PathLike, json_records
from ..reading.tables import JSON_FORMATS, RECORD_FORMATS, SPREADSHEETS, column_texts
from .id_rows import IdColumn, Ids, rows_of_array

MAX_PIECE = 2**16
"""A longer line, such as all of text8, is read in pieces."""
_ROW_LINE = re.compile(rf"[^\n]{{0,{MAX_PIECE - 1}}}[\s\S]")
"""What `readline(MAX_PIECE)` would give, without a copy of the row in a file object."""
SAMPLE_LINES = 100
TABLES = (".csv", ".tsv", *RECORD_FORMATS, *SPREADSHEETS)
HALF_CHARACTER = re.compile("[\ud800-\udfff]")
SPELLINGS = {"bytes": (re.compile(r"1?\d?\d|2[0-4]\d|25[0-5]"), "32"), "characters": (re.compile("."), "_")}
"""How the authors' scripts write enwik8 (`104 105 32`) and text8 (`h i _`): any symbol, and that for a space."""

Paths = PathLike | Sequence[PathLike]
Piece = tuple[str, bool]
"""A line without its end, or a part of one, and whether the line ends there."""


def paths_in(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, (str, Path)) else list(paths)


def files_in(paths: Paths) -> list[Path]:
    """The files in the order given. A folder or a pattern stands for its files by name, less the hidden ones."""
    files = []
    for path in map(Path, paths_in(paths)):
        if not path.is_dir() and (path.exists() or "*" not in str(path)):
            files.append(path)
            continue
        pattern = Path(glob.escape(str(path)), "**") if path.is_dir() else path
        found: dict[Path, Path] = {}
        for file in sorted(_matches(pattern), key=lambda file: file.parts):  # Windows would ignore the letter case.
            if file.is_file() and file.parent.name != "__pycache__":
                found.setdefault(file.resolve(), file)  # Links may lead to one file in several ways.
        if not found:
            raise FileNotFoundError(f"There are no files in {path}.")
        files += found.values()
    return files


def _matches(pattern: Path) -> Iterator[Path]:
    """`glob` skips hidden files, but its own `**` would follow a link in circles."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.iglob(str(pattern)))  # noqa: PTH207
        return
    split = pattern.parts.index("**")
    for top in _matches(Path(*pattern.parts[:split])):
        for folder in _folders_under(top, []):
            yield from _matches(Path(glob.escape(str(folder)), *pattern.parts[split + 1 :] or ["*"]))


def _folders_under(folder: Path, above: list[Path]) -> Iterator[Path]:
    """It and those in it at any depth, less any link that leads back to a folder `above`, or past it."""
    real = folder.resolve()
    if folder.is_dir() and not any(outer.is_relative_to(real) for outer in above):
        yield folder
        for inner in folder.glob("[!.]*"):
            yield from _folders_under(inner, [*above, real]) if inner.is_dir() else ()


@dataclass(frozen=True)
class Source:
    """The documents of `files`, or of `dataset`. A document is a text file, or a row's `text_column`."""

    locations: Sequence[PathLike]
    text_column: str = "text"
    files: Sequence[File] = ()
    dataset: Any = None
    spelled_out: bool | None = None
    """Whether the text files are in one of the `SPELLINGS`. None lets the authors' own tokenizers decide."""
    by_row: bool = False
    """Whether each row, and each line of a text file, is an example of its own."""
    needs_end_token: bool = True
    """Whether to refuse a tokenizer that cannot mark the end of a document."""
    only_looks_up: bool = False
    """For a run from an earlier release, which split at whitespace whenever its vocabulary's corpus came split."""

    def __post_init__(self) -> None:
        if isinstance(self.dataset, Mapping):
            raise ValueError(f"Pass one split of the data set, not all of {list(self.dataset)}.")

    @classmethod
    def at(cls, paths: Paths, text_column: str, encoding: str | None = None, dialect: str | None = None) -> Self:
        return cls(paths_in(paths), text_column, [File(path, encoding, dialect) for path in files_in(paths)])

    @classmethod
    def on_hub(cls, name: str, config_name: str | None, split: str, text_column: str) -> Self:
        import datasets  # It is slow to import, and files do without it.

        return cls([f"{name} ({split})"], text_column, dataset=datasets.load_dataset(name, config_name, split=split))

    def with_spelling(self, spelled_out: bool | None, is_expected: bool = False) -> Self:
        """As the user says. Else, where that form `is_expected`, as for enwik8, the first file shows if it has it."""
        if spelled_out is None and is_expected and self.files and self.files[0].format not in (*TABLES, ".npy"):
            spelled_out = bool(_spelling(self.files[0])) or None
        if spelled_out and not (self.files and all(file.format not in (*TABLES, ".npy") for file in self.files)):
            raise ValueError(f"--spelled-out is for plain text files, and {self.name} has others.")
        return replace(self, spelled_out=spelled_out)

    def without(self, held_out: "Source") -> Self:
        """This source less the files of `held_out`, and any copies of them, that a folder or pattern brought in."""
        named = [Path(location) for location in self.locations]
        others = [file.path for file in held_out.files]

        def is_held_out(file: Path) -> bool:
            if file in named:
                if any(map(file.samefile, others)):
                    raise ValueError(f"{file} is both training and validation data. Hold a part of it out.")
                return False
            return any(filecmp.cmp(file, other, shallow=False) for other in others)

        files = [file for file in self.files if not is_held_out(file.path)]
        if self.files and not files:
            raise ValueError(f"Every file in {self.name} is also validation data, so none is left to train on.")
        return replace(self, files=files)

    @property
    def name(self) -> str:
        return _listed(list(map(str, self.locations)))

    @property
    def public_name(self) -> str:
        """For a model card, which should not show the user's folders."""
        return _listed([Path(location).absolute().name for location in self.locations])

    @cached_property
    def holds_ids(self) -> bool:
        """Whether it is token ids, in arrays or in a column, and not text."""
        if self.dataset is not None:
            return self._id_column(self.dataset).holds_ids()
        by_kind = {self._kind_of(file): file for file in self.files}
        if len(by_kind) > 1:
            kinds = (f"{kind}, as in {file}" for kind, file in sorted(by_kind.items(), reverse=True)[:2])
            raise ValueError(f"A corpus cannot mix {', and '.join(kinds)}.")
        return bool(by_kind.keys() - {"text"})

    def _kind_of(self, file: File) -> str:
        if file.format == ".npy":
            return "token ids"
        is_table = file.format in TABLES or file.dialect
        return "token ids in rows" if is_table and self._id_column(file).holds_ids() else "text"

    def _id_column(self, table: Any) -> IdColumn:
        return IdColumn(table, str(table) if isinstance(table, File) else self.name, self.text_column)

    def id_rows(self) -> Iterator[Ids]:
        """Each row of token ids."""
        for table in self.files or [self.dataset]:
            is_array = isinstance(table, File) and table.format == ".npy"
            yield from rows_of_array(table.path) if is_array else self._id_column(table).rows()

    def text_rows(self) -> Iterator[str]:
        """The text of each row, and each line of a text file, less the blank ones."""
        for document in self._documents():
            if isinstance(document, str):
                yield from filter(str.strip, [document.replace("\r\n", "\n").removesuffix("\n")])
            else:
                with document.open() as lines:
                    yield from (line.removesuffix("\n") for line in lines if line.strip())

    @cached_property
    def identity(self) -> str:
        """A digest of the content, wherever it lies and whatever it is called."""
        digest = hashlib.sha256(repr((self.text_column, self.spelled_out, self.by_row, self.only_looks_up)).encode())
        for file in self.files:
            with file.path.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
            digest.update(repr((file.format, file.encoding, file.dialect)).encode())
        if self.dataset is not None:
            for row in self.id_rows() if self.holds_ids else self._dataset_rows():
                digest.update(hashlib.sha256(row.encode() if isinstance(row, str) else row.tobytes()).digest())
        return digest.hexdigest()

    def verbatim(self) -> Iterator[Iterable[str]]:
        """Each document as it is, in parts of a bounded size."""
        for document in self._documents():
            yield _slices(document) if isinstance(document, str) else _parts(document)

    def by_line(self, unit: str | None = None) -> Iterator[Iterable[Piece]]:
        """Each document a line at a time, for a tokenizer of this `unit`."""
        for document in self._documents():
            if isinstance(document, str):
                lines = _ROW_LINE.finditer(document.replace("\r\n", "\n").removesuffix("\n") + "\n")
                yield _cut_lines(line[0] for line in lines)
            else:
                yield _pieces(document, unit, bool(self.spelled_out))

    def lines(self, unit: str | None = None) -> Iterator[str]:
        return (text for document in self.by_line(unit) for text, _ in document)

    def require_text(self) -> None:
        if not any(line.strip() for line in self.lines("byte")):
            raise ValueError(f"{self.name} is empty: it holds no text.")

    def _documents(self) -> Iterator[File | str]:
        for file in self.files:
            if file.format in JSON_FORMATS:
                yield from self._texts(str(file), json_records(file))
            elif file.format in TABLES or file.dialect:
                yield from column_texts(file, self.text_column)
            else:
                yield file
        yield from self._dataset_rows()

    def _dataset_rows(self) -> Iterator[str]:
        return self._texts(self.name, enumerate(() if self.dataset is None else self.dataset, start=1))

    def _texts(self, name: str, records: Iterable[tuple[int, Mapping[str, object]]]) -> Iterator[str]:
        for number, record in records:
            by_name = {name.casefold(): value for name, value in record.items()}
            text = record.get(self.text_column, by_name.get(self.text_column.casefold()))
            if not isinstance(text, str):
                raise ValueError(
                    f"{name}, row {number} has no text in a field {self.text_column!r}. Its fields are {list(record)}; "
                    "name one with --text-column."
                )
            if half := HALF_CHARACTER.search(text):
                raise ValueError(f"{name}, row {number} holds half of a character, {half[0]!a}. Mend or remove it.")
            yield text


def _listed(names: list[str]) -> str:
    return " + ".join(names) if len(names) < 4 else f"{names[0]} + {len(names) - 1} more"


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + MAX_PIECE] for start in range(0, len(text), MAX_PIECE))


def _parts(file: File) -> Iterator[str]:
    with file.open(newline="") as text:
        yield from iter(partial(text.read, MAX_PIECE), "")


def _pieces(file: File, unit: str | None, spelled_out: bool = False) -> Iterator[Piece]:
    errors, spelling = "surrogateescape" if unit == "byte" else "strict", None
    if spelled_out and not (spelling := _spelling(file)):
        raise ValueError(f"{file} is not spelled out as enwik8 (104 105 32) or text8 (h i _) is.")
    with file.open(errors=errors) as text:
        for piece, ends_line in _cut_lines(iter(partial(text.readline, MAX_PIECE), "")):
            yield _spelled(file, piece, spelling, errors) if spelling else piece, ends_line


def _cut_lines(parts: Iterator[str]) -> Iterator[Piece]:
    """`parts` are lines with their ends, or parts of long lines."""
    pending = next(parts, "")
    while pending:
        following = next(parts, "")
        if pending.endswith("\n") or not following:
            yield pending.removesuffix("\n"), True
            pending = following
        else:  # Cut before a space, so that no word is split.
            cut = pending.rfind(" ") if " " in pending[1:] else len(pending)
            yield pending[:cut], False
            pending = pending[cut:] + following


def _spelling(file: File) -> str | None:
    symbols = {symbol for text, _ in islice(_pieces(file, "byte"), SAMPLE_LINES) for symbol in text.split()}
    fitting = (
        name for name, (form, space) in SPELLINGS.items() if space in symbols and all(map(form.fullmatch, symbols))
    )
    return next(fitting, None)


def _spelled(file: File, line: str, spelling: str, errors: str) -> str:
    symbols = line.split()
    if not all(map(SPELLINGS[spelling][0].fullmatch, set(symbols))):
        raise ValueError(f"{file} begins as spelled-out {spelling}, but goes on with {line[:40]!r}.")
    if spelling == "bytes":
        return bytes(map(int, symbols)).decode("utf-8", errors)
    return "".join(symbols).replace("_", " ")
