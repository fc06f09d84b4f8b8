"""Opening users' text and JSON files, compressed or not, with errors that name the file."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

PathLike = str | Path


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


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}).") from None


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
