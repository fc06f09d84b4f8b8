"""The vocabularies inside `cache.pkl`, `cache.pt`, `vocab.pkl` and `vocab.bin`."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .damaged_files import refuse_lfs_pointer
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
    lower_case: bool | None
    dataset: str | None
    """The authors' name for the corpus, if the file is one of their caches."""
    from_python2: bool
    from_list: bool = True
    """Whether the symbols came from a given list, and were not counted in the corpus."""


@dataclass(frozen=True)
class StoredVocabulary:
    """The attributes of the vocabulary object in a file, whatever its class."""

    name: str
    attributes: dict[Any, Any]
    dataset: str | None
    from_python2: bool

    def as_symbols(self) -> PickledVocabulary:
        symbols, ids = self.attributes.get("idx2sym"), self.attributes.get("sym2idx")
        if not (isinstance(symbols, list) and symbols and all(isinstance(symbol, str) for symbol in symbols)):
            raise PickleError(f"{self.name} holds no Transformer-XL vocabulary (a list of symbols named idx2sym).")
        by_symbol = {} if ids is None else entries(ids)
        if any(by_symbol.get(symbol, index) != index for index, symbol in enumerate(symbols)):
            raise PickleError(f"{self.name} is corrupt: its vocabulary gives a symbol two ids.")
        if (delimiter := self.attributes.get("delimiter")) not in (None, "", " ") and self.dataset:
            raise PickleError(f"{self.name} splits its text at {delimiter!r:.20}, and only whitespace is supported.")
        # Python 2 kept symbols as bytes, which a corpus need not have made valid UTF-8.
        symbols = [symbol.encode("utf-8", "backslashreplace").decode() for symbol in symbols]
        if len(set(symbols)) != len(symbols):
            raise PickleError(f"{self.name} is corrupt: its vocabulary lists a symbol twice.")
        lower_case, from_list = self.attributes.get("lower_case") is True, bool(self.attributes.get("vocab_file"))
        return PickledVocabulary(symbols, lower_case, self.dataset, self.from_python2, from_list)


@contextmanager
def open_pickle(path: Path) -> Iterator[InertUnpickler]:
    """A reader for a plain pickle, or for the one in a PyTorch file of either format."""
    refuse_lfs_pointer(path)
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
                    member.read()  # The checksum is verified at the member's end.
        except ZIP_ERRORS as error:
            raise PickleError(f"{path.name} is truncated or corrupt: {error}") from error


def load_vocabulary(path: Path) -> StoredVocabulary:
    """The file holds the vocabulary itself, a corpus with one, or a checkpoint of NVIDIA's code with one."""
    with open_pickle(path) as reader:
        root = reader.load_past_torch_header()
    try:
        outer = entries(root)
        attributes = entries(outer["vocab"]) if "idx2sym" not in outer and "vocab" in outer else outer
        dataset = (entries(outer["args"]) if "args" in outer else outer).get("dataset")
    except PickleError as error:
        raise PickleError(f"{path.name} holds no Transformer-XL vocabulary. {error}") from None
    return StoredVocabulary(path.name, attributes, dataset if isinstance(dataset, str) else None, reader.from_python2)


def read_vocabulary(path: Path) -> PickledVocabulary:
    return load_vocabulary(path).as_symbols()


def misread_as_latin_1(symbols: Iterable[str]) -> dict[str, str]:
    """The right spelling of each symbol beyond ASCII, if every one of them is UTF-8 that was decoded as Latin-1."""
    try:
        return {symbol: symbol.encode("latin-1").decode() for symbol in symbols if not symbol.isascii()}
    except UnicodeError:
        return {}
