"""The vocabularies inside `cache.pkl`, `cache.pt`, `vocab.pkl` and `vocab.bin`."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .inert_pickle import InertUnpickler, PickleError, entries

ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    UnicodeError,
    OverflowError,
    OSError,
)
"""What `zipfile` raises on a damaged, encrypted or unusual archive."""


@dataclass(frozen=True)
class PickledVocabulary:
    symbols: list[str]
    """In id order."""
    lower_case: bool
    dataset: str | None
    """The authors' name for the corpus, if the file is one of their caches."""
    from_python2: bool


@contextmanager
def open_pickle(path: Path) -> Iterator[InertUnpickler]:
    """A reader for a plain pickle, or for the one in a PyTorch file of either format."""
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        if not is_archive:
            yield InertUnpickler(file, path.name, path.stat().st_size)
            return
        try:
            with zipfile.ZipFile(file) as archive:
                members = [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]
                if len(members) != 1 or members[0].compress_type != zipfile.ZIP_STORED:
                    raise PickleError(f"{path.name} is a zip archive, but not one that PyTorch wrote.")
                with archive.open(members[0]) as member:
                    yield InertUnpickler(member, path.name, min(members[0].file_size, path.stat().st_size))
        except ZIP_ERRORS as error:
            raise PickleError(f"{path.name} is truncated or corrupt: {error}") from error


def read_vocabulary(path: Path) -> PickledVocabulary:
    with open_pickle(path) as reader:
        outer = entries(reader.load_past_torch_header())
    vocabulary = entries(outer["vocab"]) if "idx2sym" not in outer and "vocab" in outer else outer
    symbols = vocabulary.get("idx2sym")
    if not (isinstance(symbols, list) and symbols and all(isinstance(symbol, str) for symbol in symbols)):
        raise PickleError(f"{path.name} holds no Transformer-XL vocabulary (a list of symbols named idx2sym).")
    # Python 2 kept symbols as bytes, which a corpus need not have made valid UTF-8.
    symbols = [symbol.encode("utf-8", "backslashreplace").decode() for symbol in symbols]
    if len(set(symbols)) != len(symbols):
        raise PickleError(f"{path.name} is corrupt: its vocabulary lists a symbol twice.")
    dataset = outer.get("dataset")
    return PickledVocabulary(
        symbols,
        vocabulary.get("lower_case") is True,
        dataset if isinstance(dataset, str) else None,
        reader.from_python2,
    )


def misread_as_latin_1(symbols: Iterable[str]) -> dict[str, str]:
    """The right spelling of each symbol beyond ASCII, if every one of them is UTF-8 that was decoded as Latin-1."""
    try:
        return {symbol: symbol.encode("latin-1").decode() for symbol in symbols if not symbol.isascii()}
    except UnicodeError:
        return {}
