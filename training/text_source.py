"""Where a corpus comes from: a text or JSON Lines file, compressed or not, or a data set on the Hub."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from gzip import BadGzipFile
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

import datasets
from fsspec.compression import compr
from fsspec.utils import infer_compression

MAX_PIECE = 2**16
"""A longer line, such as all of text8, is read in pieces."""


@contextmanager
def open_text(path: Path, newline: str | None = None, errors: str = "strict") -> Iterator[IO[str]]:
    """Open a UTF-8 file that may be compressed, and name it in any error."""
    try:
        with path.open("rb") as raw:
            stream = compr[infer_compression(path.name.lower())](raw, mode="rb")
            yield TextIOWrapper(stream, "utf-8-sig", errors, newline)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(f"{path} is not UTF-8 text (it has the byte {byte:#04x}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from None


def json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line number and the object of each line of a JSON Lines file."""
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{path}, line {number} is not JSON ({error.msg}). Put one object on a line."
                ) from None
            if not isinstance(record, dict):
                raise ValueError(f"{path}, line {number} is not a JSON object. Put one object on a line.")
            yield number, record


def format_of(path: Path) -> str:
    """A file's suffix in lower case, not counting that of its compression."""
    name = path.name.lower()
    return Path(Path(name).stem if infer_compression(name) else name).suffix


@dataclass(frozen=True)
class TextSource:
    """A local file or, if `split` is set, that split of the Hub data set `location`."""

    location: str
    text_column: str = "text"
    split: str | None = None
    config_name: str | None = None

    def __str__(self) -> str:
        return self.location if self.split is None else f"{self.location} ({self.split})"

    def identity(self) -> str:
        """Changes whenever the text may have."""
        if self.split is not None and not Path(self.location).exists():
            return repr(self)
        location, digest = Path(self.location), hashlib.sha256()
        for path in sorted(filter(Path.is_file, location.rglob("*"))) if self.split else [location]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return repr((digest.hexdigest(), format_of(location), self.text_column, self.split, self.config_name))

    def pieces(self, any_bytes: bool = False) -> Iterator[tuple[str, bool]]:
        """The text a line at a time, without line ends. The flag is false where a long line goes on."""
        path = Path(self.location)
        if self.split is not None or format_of(path) in (".jsonl", ".json", ".ndjson"):
            for text in self._records():
                yield from ((line, True) for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"))
            return
        with open_text(path, errors="surrogateescape" if any_bytes else "strict") as file:
            pending = file.readline(MAX_PIECE)
            while pending:
                following = file.readline(MAX_PIECE)
                if pending.endswith("\n") or not following:
                    yield pending.removesuffix("\n"), True
                    pending = following
                else:  # Cut before a space, so that no word is split.
                    cut = pending.rfind(" ") if " " in pending[1:] else len(pending)
                    yield pending[:cut], False
                    pending = pending[cut:] + following

    def lines(self, any_bytes: bool = False) -> Iterator[str]:
        return (text for text, _ in self.pieces(any_bytes))

    def _records(self) -> Iterator[str]:
        if self.split is None:
            records = json_records(Path(self.location))
        else:
            records = enumerate(datasets.load_dataset(self.location, self.config_name, split=self.split), start=1)
        for number, record in records:
            by_name = {name.casefold(): value for name, value in record.items()}
            text = record.get(self.text_column, by_name.get(self.text_column.casefold()))
            if not isinstance(text, str):
                raise ValueError(
                    f"{self}, row {number} has no text in a field {self.text_column!r}. Its fields are {list(record)}; "
                    "name one with --text-column."
                )
            yield text
