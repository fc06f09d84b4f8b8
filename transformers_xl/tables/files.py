"""Opening users' files, compressed or not, and deciding what each one is. Errors name the file."""

import codecs
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader, StringIO, TextIOWrapper
from itertools import islice, zip_longest
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any, Literal
from zipfile import BadZipFile, ZipFile

from fsspec.compression import compr
from fsspec.utils import infer_compression

Kind = Literal["delimited", "json", "parquet", "workbook", "array", "text"]
KINDS: dict[str, Kind] = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "workbook"),
    ".parquet": "parquet",
    ".npy": "array",
}
DIALECTS = {"comma": ",", "tab": "\t", "semicolon": ";", "bar": "|", "unquoted-tab": "\t"}
"""With their delimiters. In the last, quotation marks are plain text, as they are in most published data sets."""
ARCHIVES = (".tar", ".tgz", ".tbz2", ".txz", ".7z", ".rar")
HEAD_CHARACTERS = 2**18
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


class NotText(ValueError):
    """A file cannot be decoded."""


@dataclass(frozen=True)
class File:
    """A user's file, with what they said about how it is written."""

    path: Path
    encoding: str | None = None
    dialect: str | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        if self.dialect not in (None, *DIALECTS):
            raise ValueError(f"--dialect must be one of {', '.join(DIALECTS)}, not {self.dialect!r}.")

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def format(self) -> str:
        """The suffix of the content in lower case, so not that of its compression."""
        name = self.path.name.lower()
        if name.endswith(".zip"):
            with self._naming_errors(), ZipFile(self.path) as archive:
                name = self._only_member(archive).lower()
        elif infer_compression(name):
            name = Path(name).stem
        return Path(name).suffix

    @cached_property
    def kind(self) -> Kind:
        """By its suffix, or else by its start. A `text` may still have columns: see `is_table`."""
        if self.format in KINDS or self.dialect:
            return KINDS.get(self.format, "delimited")
        return "json" if self.header is None and _JSON_START.match("".join(self.head)) else "text"

    @cached_property
    def head(self) -> list[str]:
        """The first lines, with their ends. All guesses about the layout are made from these."""
        with self.open(newline="") as text:
            start = text.read(HEAD_CHARACTERS)
        lines = list(_without_marks(StringIO(start, newline="")))
        return lines if len(start) < HEAD_CHARACTERS else lines[:-1] or lines

    @cached_property
    def document(self) -> dict[str, Any] | None:
        """The content, if it is a single JSON object, on one line or on many."""
        if self.kind != "json" or "".join(self.head).lstrip()[:1] != "{":
            return None
        first, *second = islice(filter(str.strip, self.lines()), 2)
        try:
            found: dict[str, Any] = json.loads(first)
        except json.JSONDecodeError:  # The object goes on in the next line, unless that begins another.
            return dict(self.json()) if second and not second[0].startswith("{") else None
        return None if second else found

    def json(self) -> Any:
        return self.parsed("".join(self.lines()))

    def parsed(self, text: str, first_line: int = 1) -> Any:
        try:
            return json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            advice = "Use an array of objects, or one object on each line."
            raise ValueError(
                f"{self}, line {first_line + error.lineno - 1} is not JSON ({error.msg}). {advice}"
            ) from None

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Each with its end."""
        with self.open(newline) as text:
            yield from _without_marks(text)

    def filled_lines(self) -> Iterator[str]:
        """The lines that are not blank, without their ends."""
        return (line.removesuffix("\n") for line in self.lines() if line.strip())

    @contextmanager
    def open(self, newline: str | None = None, errors: str = "strict") -> Iterator[IO[str]]:
        if self.format in ARCHIVES or self.path.suffix.lower() in ARCHIVES:
            raise ValueError(f"{self} is an archive. Unpack it, and name its files.")
        try:
            named = codecs.lookup(self.encoding or "utf-8").name
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is not an encoding that Python knows.") from None
        with self._naming_errors(), self.path.open("rb") as raw:
            if self.path.suffix.lower() == ".zip":
                archive = ZipFile(raw)
                stream: Any = archive.open(self._only_member(archive))
            else:
                stream = compr[infer_compression(self.path.name.lower())](raw, mode="rb")
            start = (stream := BufferedReader(stream)).peek()
            marked = json.detect_encoding(start[:3])  # With so few bytes, it goes by the byte-order mark alone.
            encoding = named if marked == "utf-8" or named.startswith("utf-32") else marked
            sample = start.decode(encoding, "replace")
            if errors == "strict" and sample.count("\0") > len(sample) / 4:
                raise NotText(
                    f"{self} is full of NULs, so it is no text. If it is UTF-16 or UTF-32, name its encoding, as in "
                    "--encoding utf-16-le."
                )
            try:
                yield TextIOWrapper(stream, encoding, errors, newline)
            except UnicodeError as error:
                where = f", line {self._first_bad_line()}" if errors == "strict" else ""
                raise NotText(
                    f"{self} is not {encoding.removesuffix('-sig').upper()} text ({getattr(error, 'reason', error)}"
                    f"{where}). Repair it, or name its encoding, as in --encoding cp1252."
                ) from None

    def _first_bad_line(self) -> int:
        """The decoder's own position counts from the start of its buffer."""
        with self.open(errors="replace") as marked, self.open(errors="ignore") as dropped:
            return next((n for n, (one, other) in enumerate(zip_longest(marked, dropped), 1) if one != other), 1)

    def _only_member(self, archive: ZipFile) -> str:
        """macOS adds hidden files of its own to a zip."""
        names = [info.filename for info in archive.infolist() if not info.is_dir()]
        names = [name for name in names if not Path(name).name.startswith(".")]
        if len(names) != 1:
            raise ValueError(f"{self} is an archive of {len(names)} files. Unpack it, and name its files.")
        return names[0]

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, RuntimeError, zlib.error, LZMAError, BadZipFile) as error:
            if getattr(error, "filename", None):  # It could not be opened, and the message says so.
                raise
            raise ValueError(f"{self} is truncated or corrupt, or cannot be unpacked: {error}") from None


def _without_marks(lines: Iterable[str]) -> Iterator[str]:
    """Joined files have a byte-order mark where each began. Windows' `copy` also puts Ctrl-Z after the last."""
    return (line.removeprefix("\ufeff") for line in lines if line != "\x1a")
