"""A corpus as one long run of token ids, memory-mapped."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from huggingface_hub.constants import HF_HOME
from numpy.typing import ArrayLike, DTypeLike, NDArray
from transformers import PreTrainedTokenizerBase

from ..files.saving import replacing
from ..options.declaring import PathLike
from ..options.shared import FileOptions
from ..tables.reading import Rows, refuse_unread_options
from ..tokenization.unknown_tokens import UnknownTokens
from .encoding import DOCUMENT, Run, encoded, end_token_of, reads_lines, tokenizer_facts
from .id_rows import load_array
from .sources import Paths, Source

FORMAT = 6
BLOCK = 2**20
"""Tokens at a time, in a pass over the whole corpus."""


@dataclass(frozen=True, eq=False)
class _Part:
    """An array, or the means to map one from a file. The pages of a lasting map would pile up in RAM."""

    array: NDArray[Any] | Callable[[], NDArray[Any]]
    length: int

    @classmethod
    def in_file(cls, path: PathLike, dtype: DTypeLike, length: int, offset: int = 0) -> Self:
        return cls(partial(np.memmap, str(path), dtype, "r", offset, length), length)

    def open(self) -> NDArray[Any]:
        return np.asarray(self.array() if callable(self.array) else self.array)


class Corpus:
    """Token ids in a row, read by slicing. RAM does not grow with the corpus, and a text is tokenized only once.

    Our two tokenizers read text by the line. Any other encodes each document verbatim, followed by its end token.
    Build one with `from_file`, `from_hub`, `from_dataset` or `from_ids`.

    Args:
        name: What messages call it.
        parts: The arrays of ids, in order.
        begins: For a text or a table, whether each token begins a line or a document.
        end_token_id: The token after which a new document begins, if there is one.
        unknown: For a text, the share of its tokens that the tokenizer did not know.
        unknown_tokens: That tokenizer's check of this share.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[_Part],
        begins: _Part | None = None,
        end_token_id: int | None = None,
        unknown: float | None = None,
        unknown_tokens: UnknownTokens | None = None,
    ) -> None:
        self.name, self.end_token_id, self.unknown = name, end_token_id, unknown
        self._parts, self._begins, self._unknown_tokens = parts, begins, unknown_tokens
        self._edges = [0, *accumulate(part.length for part in parts)]
        self._open: Callable[[_Part], NDArray[Any]] = _Part.open
        if not len(self):
            raise ValueError(f"{name} is empty: it holds no tokens.")
        self.is_text = unknown is not None
        self.has_rows_of_ids = begins is not None and not self.is_text
        if not self.is_text and self.id_range[0] < 0:
            raise ValueError(f"{name} holds {self.id_range[0]}, but token ids must not be negative.")

    @classmethod
    def from_file(
        cls,
        path: Paths,
        tokenizer: Any = None,
        text_column: str = "text",
        *,
        encoding: str | None = None,
        dialect: str | None = None,
        header: bool | None = None,
        spelled_out: bool | None = None,
    ) -> Self:
        """Read text files, tables of text or of token ids, or `.npy` arrays of token ids.

        Args:
            path: A file, a folder, a pattern such as `src/**/*.py`, or a list of them.
            tokenizer: Any Hugging Face tokenizer. Token ids need none.
            text_column: A table's column or field with the text or the ids. By default `text`, or `input_ids`.
            encoding: The text files' encoding, such as cp1252. By default UTF-8.
            dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
            header: Whether there is a header, if the file leaves that open.
            spelled_out: The text is written as the authors' scripts prepare enwik8 or text8.
        """
        source = Source.at(path, text_column, options := FileOptions(encoding=encoding, dialect=dialect, header=header))
        refuse_unread_options(options, source.parts)
        return cls._of(source.with_spelling(spelled_out), tokenizer)

    @classmethod
    def from_hub(
        cls,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        config_name: str | None = None,
        split: str = "train",
        text_column: str = "text",
    ) -> Self:
        """Read anything that `datasets.load_dataset` can load.

        Args:
            name: The data set's id or folder.
            tokenizer: Any Hugging Face tokenizer.
            config_name: The data set's configuration.
            split: Its split.
            text_column: The column that holds the text.
        """
        return cls._of(Source.on_hub(name, config_name, split, text_column), tokenizer)

    @classmethod
    def from_dataset(cls, dataset: object, tokenizer: Any = None, text_column: str = "text") -> Self:
        """Read a `datasets` object, with a document in each row.

        Args:
            dataset: A `Dataset` or an `IterableDataset`.
            tokenizer: Any Hugging Face tokenizer. Token ids need none.
            text_column: The column that holds the text or the ids. By default `text`, or `input_ids`.
        """
        return cls._of(Source(["The data set"], [Rows("The data set", dataset)], (), text_column), tokenizer)

    @classmethod
    def from_ids(cls, ids: ArrayLike | torch.Tensor, end_token_id: int | None = None) -> Self:
        """Use tokens that are integers already. An array is not copied.

        Args:
            ids: [length] a NumPy array, a tensor or a list.
            end_token_id: The token that ends a document, for training with resets.
        """
        array = ids.numpy(force=True) if isinstance(ids, torch.Tensor) else np.asarray(ids)
        return cls("The array", [_as_part(array, "The array")], end_token_id=end_token_id)

    @classmethod
    def _of(cls, source: Source, tokenizer: Any) -> Self:
        if source.holds_ids:
            end = None if tokenizer is None else tokenizer.eos_token_id
            arrays = {file: load_array(file.path) for file in source.files if file.format == ".npy"}
            if arrays and not (source.by_row and all(array.ndim == 2 for array in arrays.values())):
                parts = [_as_part(arrays[file], str(file)) for file in source.files]
                return cls(source.name, parts, end_token_id=end)
            rows = ((row.tolist(), DOCUMENT, 0) for row in source.id_rows() if len(row))
            ids, begins, _ = _cached([source.identity], rows)
            return cls(source.name, [ids], begins, end)
        if tokenizer is None:
            raise ValueError(f"{source.name} is text, which needs a tokenizer. Without one, use token ids.")
        end = None if source.by_row or reads_lines(tokenizer) else end_token_of(source, tokenizer)
        ids, begins, unknown = _cached([source.identity, tokenizer_facts(tokenizer)], encoded(source, tokenizer))
        return cls(source.name, [ids], begins, end, unknown / max(ids.length, 1), UnknownTokens.of(tokenizer))

    def __len__(self) -> int:
        return self._edges[-1]

    def __getitem__(self, span: slice) -> NDArray[np.int64]:
        start, stop, _ = span.indices(len(self))
        found = [np.zeros(0, np.int64)]
        while start < stop:
            index = bisect_right(self._edges, start) - 1
            found.append(self._open(self._parts[index])[start - self._edges[index] : stop - self._edges[index]])
            start = self._edges[index + 1]
        return np.concatenate(found, dtype=np.int64)

    def _check_unknown(self) -> None:
        if self._unknown_tokens and self.unknown:
            self._unknown_tokens.check(self.unknown, self.name)

    def _for_one_batch(self) -> Self:
        """A view that keeps its files mapped from read to read, since mapping takes longer than reading a row."""
        view = copy(self)
        view._open = lru_cache(4)(_Part.open)
        return view

    def starts_line(self, span: slice) -> NDArray[np.int64]:
        """1 at the first token of each line.

        Args:
            span: The positions.
        """
        return (self._begun(span) > 0).astype(np.int64)

    def starts_document(self, span: slice) -> NDArray[np.bool_]:
        """True at the first token of each file or row, and after each end token.

        Args:
            span: The positions.
        """
        start, stop, _ = span.indices(len(self))
        starts: NDArray[np.bool_] = self._begun(span) == DOCUMENT
        if self.end_token_id is not None and start < stop:
            starts[start == 0 :] |= self[max(start - 1, 0) : stop - 1] == self.end_token_id
        return starts

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ids."""
        digest = hashlib.sha256()
        for span in self.blocks():
            digest.update(self[span].astype("<u4").data)
        return digest.hexdigest()[:32]

    @cached_property
    def id_range(self) -> tuple[int, int]:
        """The smallest id and the largest."""
        ends = [(int(ids.min()), int(ids.max())) for ids in map(self.__getitem__, self.blocks())]
        return min(low for low, _ in ends), max(high for _, high in ends)

    def blocks(self) -> Iterator[slice]:
        """Spans that cover the corpus, each small enough to hold."""
        return (slice(start, start + BLOCK) for start in range(0, len(self), BLOCK))

    def _begun(self, span: slice) -> NDArray[np.int8]:
        start, stop, _ = span.indices(len(self))
        if self._begins is not None:
            return self._open(self._begins)[span].copy()
        return np.isin(np.arange(start, stop), self._edges).astype(np.int8) * np.int8(DOCUMENT)


def _as_part(array: NDArray[Any], name: str) -> _Part:
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} holds {array.dtype} values, but token ids must be integers.")
    if array.size not in array.shape:
        raise ValueError(f"{name} has the shape {list(array.shape)}, but a corpus is one row of ids. Flatten it.")
    array = whole = array.reshape(-1)
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole, np.memmap) and whole.mode == "r" and whole.filename and array.flags.c_contiguous:
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        return _Part.in_file(whole.filename, array.dtype, len(array), offset)
    return _Part(array, len(array))


def _cached(facts: list[object], runs: Iterable[Run]) -> tuple[_Part, _Part, int]:
    """The ids, what each begins, and the number of unknown ones. The `runs` are read only if the `facts` are new."""
    key = json.dumps([FORMAT, *facts], sort_keys=True)
    stem = _private_cache() / hashlib.sha256(key.encode()).hexdigest()[:32]
    ids, begins, unknown = files = [stem.with_suffix(suffix) for suffix in (".ids", ".begins", ".unknown")]
    if not all(map(Path.exists, files)):
        _write(runs, files)
    length = begins.stat().st_size
    return _Part.in_file(ids, "<i4", length), _Part.in_file(begins, np.int8, length), int(unknown.read_bytes())


def _private_cache() -> Path:
    """The token ids give the text away, and the user's own copy of it may be private."""
    cache = Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"), "transformers_xl")
    cache = cache.expanduser().absolute()
    cache.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # A mounted bucket has no modes, and a read-only cache may be someone else's.
        cache.chmod(0o700)
    return cache


def _write(runs: Iterable[Run], files: Sequence[Path]) -> None:
    """The files get their names once all are whole."""
    with ExitStack() as stack:
        drafts, unknown = [stack.enter_context(replacing(file, private=True)) for file in files], 0
        with drafts[0].open("wb") as ids_file, drafts[1].open("wb") as begins_file:
            for ids, begins, unknown_in_run in runs:
                ids_file.write(np.array(ids, "<i4").tobytes())
                begins_file.write(bytes([begins]).ljust(len(ids), b"\0"))
                unknown += unknown_in_run
        drafts[2].write_text(str(unknown), encoding="utf-8")
