"""The order in which one epoch reads a corpus."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .corpus import Corpus

MAX_GROUPS = 2**20
"""Bounds the RAM that an order takes. Beyond this many documents, neighbours move together."""


def group_starts(corpus: Corpus, group_len: int) -> NDArray[np.int64]:
    """Where the corpus may be cut: at the first document that begins in each stretch of `group_len` tokens."""
    group_len = max(1, group_len, len(corpus) // MAX_GROUPS)
    found = [np.zeros(1, np.int64)]
    for span in corpus.blocks():
        found.append(_first_in_each(span.start + np.flatnonzero(corpus.starts_document(span)), group_len))
    return _first_in_each(np.concatenate(found), group_len)


def _first_in_each(positions: NDArray[np.int64], group_len: int) -> NDArray[np.int64]:
    return positions[np.unique(positions // group_len, return_index=True)[1]]


class Order:
    """The groups of documents in a random order, joined to a ring that is opened at a random token.

    Every token occurs once, so an epoch has as many steps as without it.
    """

    def __init__(self, starts: NDArray[np.int64], length: int, random: np.random.Generator) -> None:
        order = random.permutation(len(starts))
        sources, lengths = starts[order], np.diff(starts, append=length)[order]
        self._edges = np.concatenate([[0], lengths.cumsum()])
        self._sources, self._length, self._offset = sources, length, int(random.integers(length))

    def spans(self, span: slice) -> Iterator[slice]:
        """The parts of the corpus that make up a span of the epoch."""
        start, stop, _ = span.indices(self._length)
        while start < stop:
            position = (start + self._offset) % self._length
            group = np.searchsorted(self._edges, position, "right") - 1
            count = min(stop - start, int(self._edges[group + 1]) - position)
            source = int(self._sources[group] + position - self._edges[group])
            yield slice(source, source + count)
            start += count


class ShuffledCorpus(Corpus):
    """A view of a corpus in another order."""

    def __init__(self, corpus: Corpus, order: Order) -> None:
        self._corpus, self._order = corpus, order
        self.name, self.end_token_id, self.is_text = corpus.name, corpus.end_token_id, corpus.is_text
        self.has_rows_of_ids = corpus.has_rows_of_ids

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, span: slice) -> NDArray[np.int64]:
        return self._joined(self._corpus.__getitem__, span)

    def starts_line(self, span: slice) -> NDArray[np.int64]:
        return self._joined(self._corpus.starts_line, span)

    def starts_document(self, span: slice) -> NDArray[np.bool_]:
        return self._joined(self._corpus.starts_document, span)

    def _joined(self, read: Any, span: slice) -> NDArray[Any]:
        return np.concatenate([read(part) for part in self._order.spans(span)] or [read(slice(0, 0))])
