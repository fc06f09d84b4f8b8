"""A corpus as one long run of token ids, tokenized once and memory-mapped."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np
from numpy.typing import NDArray

from .text_source import TextSource

BLOCK = 2**14
"""Tokens in a row of the Arrow table. With equal rows, a position is found by division."""
CHARACTERS_PER_BATCH = 2**17
FORMAT = 1
FEATURES = {"ids": "int32", "starts_line": "int8"}


class Corpus:
    """Token ids in `datasets`' cache. RAM does not grow with the corpus, and a second use does not tokenize again.

    Transformer-XL's tokenizers end each line as their corpus did. For XLNet an empty line ends a document.
    """

    def __init__(self, source: TextSource, tokenizer: Any) -> None:
        self.name = str(source)
        self.fingerprint = _fingerprint(source, tokenizer)
        features = {name: datasets.List(datasets.Value(dtype)) for name, dtype in FEATURES.items()}
        try:
            self._table = datasets.Dataset.from_generator(
                _blocks,
                datasets.Features(features),
                gen_kwargs={"source": source, "tokenizer": tokenizer},
                fingerprint=self.fingerprint,
                writer_batch_size=16,
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None
        rows = self._table.data.column("ids")
        self._length = BLOCK * (len(rows) - 1) + len(rows[-1])

    @classmethod
    def from_file(cls, path: str | Path, tokenizer: Any, text_column: str = "text") -> Self:
        """UTF-8 text, or JSON Lines with a `text_column`. Either may be compressed (.gz, .bz2, .xz)."""
        return cls(TextSource(str(path), text_column), tokenizer)

    @classmethod
    def from_hub(
        cls, name: str, tokenizer: Any, config_name: str | None = None, split: str = "train", text_column: str = "text"
    ) -> Self:
        """Anything that `datasets.load_dataset` can load."""
        return cls(TextSource(name, text_column, split, config_name), tokenizer)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> NDArray[np.int64]:
        return self._read("ids", span)

    def starts_line(self, span: slice) -> NDArray[np.int64]:
        """1 at the first token of each line."""
        return self._read("starts_line", span)

    def _read(self, name: str, span: slice) -> NDArray[np.int64]:
        start, stop, _ = span.indices(self._length)
        rows = self._table.data.column(name)
        parts = [
            rows[block].values.to_numpy()[max(start - block * BLOCK, 0) : stop - block * BLOCK]
            for block in range(start // BLOCK, -(-stop // BLOCK))
        ]
        return np.concatenate([np.zeros(0, np.int64), *parts])


def _fingerprint(source: TextSource, tokenizer: Any) -> str:
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    options = ("corpus_split", "keep_newlines", "bos_token", "eos_token", "unk_token", "split_special_tokens")
    facts = [FORMAT, source.identity(), backend, [getattr(tokenizer, name, None) for name in options]]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _batches(pieces: Iterator[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 1
        if size >= CHARACTERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded_lines(source: TextSource, tokenizer: Any) -> Iterator[list[int]]:
    any_bytes = getattr(tokenizer, "unit", None) == "byte"
    by_convention = hasattr(tokenizer, "encode_lines")
    spelled_out = by_convention and tokenizer.is_spelled_out(list(islice(source.lines(any_bytes), 100)))
    has_line_end = by_convention and bool(tokenizer.encode_lines([""])[0])
    has_text, in_document = False, False
    for batch in _batches(source.pieces(any_bytes)):
        texts = [text for text, _ in batch]
        has_text = has_text or any(text.strip() for text in texts)
        if by_convention:
            for (_, ends_line), ids in zip(batch, tokenizer.encode_lines(texts, spelled_out), strict=True):
                yield ids[:-1] if has_line_end and not ends_line else ids
            continue
        for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]:
            yield ids or ([tokenizer.convert_tokens_to_ids("<eod>")] if in_document else [])
            in_document = bool(ids)
    if not has_text:
        raise ValueError(f"{source} is empty: it holds no text.")


def _blocks(source: TextSource, tokenizer: Any) -> Iterator[dict[str, Any]]:
    ids: list[int] = []
    starts: list[int] = []
    for line in filter(None, _encoded_lines(source, tokenizer)):
        ids += line
        starts += [1] + [0] * (len(line) - 1)
        while len(ids) > BLOCK:
            yield {"ids": np.array(ids[:BLOCK], np.int32), "starts_line": np.array(starts[:BLOCK], np.int8)}
            del ids[:BLOCK], starts[:BLOCK]
    yield {"ids": ids, "starts_line": starts}
