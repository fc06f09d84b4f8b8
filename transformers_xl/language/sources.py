"""Where a corpus comes from: files, folders and tables, or a `datasets` object."""

import filecmp
import glob
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ..inference.fasta import fasta_records, is_fasta
from ..inference.ids import as_ids
from ..options.declaring import PathLike
from ..options.shared import FileOptions
from ..tables.files import KINDS, File, NotText
from ..tables.grids import is_table
from ..tables.reading import Row, Rows, load_dataset, read_table
from ..tables.report import ReadReport
from .id_rows import USUAL_COLUMN, load_array, spells_ids

MAX_PIECE = 2**16
"""A longer line, such as all of text8, is read in pieces."""
_ROW_LINE = re.compile(rf"[^\n]{{0,{MAX_PIECE - 1}}}[\s\S]")
"""What `readline(MAX_PIECE)` would give, without a copy of the row in a file object."""
SAMPLE_LINES = 100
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
    """The documents of some files or of a data set. A document is a text file, a FASTA record or a row's cell."""

    locations: Sequence[PathLike]
    parts: Sequence[File | Rows]
    texts: Collection[File] = ()
    """The parts that are running text. The others are tables or arrays."""
    text_column: str = "text"
    spelled_out: bool | None = None
    """Whether the text files are in one of the `SPELLINGS`. None lets the authors' own tokenizers decide."""
    by_row: bool = False
    """Whether each row, and each line of a text file, is an example of its own."""
    needs_end_token: bool = True
    """Whether to refuse a tokenizer that cannot mark the end of a document."""
    only_looks_up: bool = False
    """For a run from an earlier release, which split at whitespace whenever its vocabulary's corpus came split."""

    @classmethod
    def at(cls, paths: Paths, text_column: str, options: FileOptions | None = None) -> Self:
        options = options or FileOptions()
        files = [File(path, options.encoding, options.dialect, options.header) for path in files_in(paths)]
        return cls(paths_in(paths), files, {file for file in files if _is_running_text(file, text_column)}, text_column)

    @classmethod
    def on_hub(cls, name: str, config_name: str | None, split: str, text_column: str) -> Self:
        rows = Rows(f"{name} ({split})", load_dataset(name, config_name, split=split))
        return cls([rows.name], [rows], (), text_column)

    @property
    def files(self) -> list[File]:
        return [part for part in self.parts if isinstance(part, File)]

    def with_spelling(self, spelled_out: bool | None, is_expected: bool = False) -> Self:
        """As the user says. Else, where that form `is_expected`, as for enwik8, the first file shows if it has it."""
        if spelled_out is None and is_expected and self._is_text(self.parts[0]):
            spelled_out = bool(_spelling(self.files[0])) or None
        if spelled_out and not all(map(self._is_text, self.parts)):
            raise ValueError(f"--spelled-out is for plain text files, and {self.name} has others.")
        return replace(self, spelled_out=spelled_out)

    def _is_text(self, part: File | Rows) -> TypeGuard[File]:
        return isinstance(part, File) and part in self.texts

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

        parts = [part for part in self.parts if not (isinstance(part, File) and is_held_out(part.path))]
        if not parts:
            raise ValueError(f"Every file in {self.name} is also validation data, so none is left to train on.")
        return replace(self, parts=parts)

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
        by_kind = {self._kind_of(part): part for part in self.parts}
        if len(by_kind) > 1:
            kinds = (f"{kind}, as in {by_kind[kind]}" for kind in sorted(by_kind, reverse=True)[:2])
            raise ValueError(f"A corpus cannot mix {', and '.join(kinds)}.")
        return "text" not in by_kind

    def _kind_of(self, part: File | Rows) -> str:
        if _is_array(part):
            return "token ids"
        report = ReadReport()
        return (
            "token ids in rows" if not self._is_text(part) and spells_ids(self._rows(part, report), report) else "text"
        )

    def _rows(self, table: File | Rows, report: ReadReport | None = None) -> Iterator[Row]:
        """A copy of the table is read, since a file keeps its first lines in RAM, and a corpus may have thousands."""
        for row in read_table(replace(table), _columns(self.text_column), report=report):
            if "text" not in row.values:
                raise ValueError(f"{row.place} has no text in a field {self.text_column!r}. It has {list(row.record)}.")
            yield row

    def id_rows(self) -> Iterator[NDArray[np.int32]]:
        """Each row of token ids."""
        for part in self.parts:
            if _is_array(part):
                yield from (as_ids(row.tolist(), f"{part}, row {n}") for n, row in enumerate(load_array(part.path), 1))
            else:
                yield from filter(len, (as_ids(row.values["text"], row.place) for row in self._rows(part)))

    def text_rows(self) -> Iterator[str]:
        """The text of each row, and each line of a text file, less the blank ones."""
        for document in self._documents():
            if isinstance(document, str):
                yield from filter(str.strip, [document.replace("\r\n", "\n").removesuffix("\n")])
            else:
                yield from document.filled_lines()

    @cached_property
    def identity(self) -> str:
        """A digest of the content, wherever it lies and whatever it is called."""
        digest = hashlib.sha256(repr((self.text_column, self.spelled_out, self.by_row, self.only_looks_up)).encode())
        for file in self.files:
            with file.path.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
            digest.update(repr((file.format, file.encoding, file.dialect, file.header)).encode())
            digest.update(b"FASTA" * (file in self.texts and _is_fasta(file)))  # Older caches read it as prose.
        for row in () if self.files else self._rows(self.parts[0]):
            digest.update(hashlib.sha256(repr(row.values["text"]).encode()).digest())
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
        for part in self.parts:
            if not self._is_text(part):
                yield from (row.text("text") for row in self._rows(part))
            elif _is_fasta(part):
                yield from (sequence for _, sequence in fasta_records(part.lines()))
            else:
                yield part


def _columns(text_column: str) -> dict[str, list[str]]:
    """A table without the default column `text` may have `input_ids`."""
    return {"text": [text_column, USUAL_COLUMN] if text_column == "text" else [text_column]}


def _is_running_text(file: File, text_column: str) -> bool:
    """Source code is never taken for a table. A corpus of bytes may be no text, and then it is no table either."""
    if file.format != ".txt" and not file.dialect:
        return file.format not in KINDS
    try:
        return not is_table(replace(file), _columns(text_column), {})
    except NotText:
        return not file.dialect


def _is_fasta(file: File) -> bool:
    with file.open(errors="replace") as text:
        return is_fasta(file.format, iter(partial(text.readline, MAX_PIECE), ""))


def _is_array(part: File | Rows) -> TypeGuard[File]:
    return isinstance(part, File) and part.format == ".npy"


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
