"""Opening users' text and JSON files, compressed or not, with errors that name the file."""

import codecs
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import TextIOWrapper
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from fsspec.compression import compr
from fsspec.utils import infer_compression

PathLike = str | Path
DIALECTS = {"comma": ",", "tab": "\t", "semicolon": ";", "bar": "|", "unquoted-tab": "\t"}
"""With their delimiters. In the last, quotation marks are plain text, as they are in most published data sets."""
ARCHIVES = (".tar", ".tgz", ".tbz2", ".txz", ".7z", ".rar")


@dataclass(frozen=True)
class File:
    """A user's file, with what they said about how it is written."""

    path: Path
    encoding: str | None = None
    dialect: str | None = None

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

    @contextmanager
    def open(self, newline: str | None = None, errors: str = "strict") -> Iterator[IO[str]]:
        if self.format in ARCHIVES or self.path.suffix.lower() in ARCHIVES:
            raise ValueError(f"{self} is an archive. Unpack it, and name its files.")
        try:
            encoding = codecs.lookup(self.encoding or "utf-8").name
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is not an encoding that Python knows.") from None
        with self._naming_errors(), self.path.open("rb") as raw:
            if self.path.suffix.lower() == ".zip":
                archive = ZipFile(raw)
                stream = archive.open(self._only_member(archive))
            else:
                stream = compr[infer_compression(self.path.name.lower())](raw, mode="rb")
            yield TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors, newline)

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
        except UnicodeError as error:
            raise ValueError(
                f"{self} is not {self.encoding or 'UTF-8'} text ({error}). Name its encoding, as in --encoding cp1252."
            ) from None
        except (EOFError, OSError, RuntimeError, zlib.error, LZMAError, BadZipFile) as error:
            if getattr(error, "filename", None):  # It could not be opened, and the message says so.
                raise
            raise ValueError(f"{self} is truncated or corrupt, or cannot be unpacked: {error}") from None


def read_json(file: File) -> Any:
    with file.open() as text:
        try:
            return json.load(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}, line {error.lineno} is not valid JSON ({error.msg}).") from None


def json_records(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON array or of JSON Lines, each with its number or that of its line."""
    with file.open() as text:
        is_array = text.read(1024).lstrip().startswith("[")
    for number, record in enumerate(read_json(file), start=1) if is_array else _json_lines(file):
        if not isinstance(record, dict):
            raise ValueError(f"{file}, row {number} is not a JSON object. Each row must be one.")
        yield number, record


def _json_lines(file: File) -> Iterator[tuple[int, object]]:
    with file.open() as text:
        for number, line in enumerate(text, start=1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                advice = "Put one object on a line."
                raise ValueError(f"{file}, line {number} is not JSON ({error.msg}). {advice}") from None
