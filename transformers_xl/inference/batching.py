"""Dividing work by tokens and characters, so that memory does not depend on how long the rows are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

ROW_TOKENS = 512
"""A batch has room for `batch_size` rows of this length, or for fewer rows that are longer."""
FREE_PADDING = 64
CHUNK_ROWS, CHUNK_CHARACTERS = 4096, 2**19
"""How much is tokenized, sorted and decoded at a time. A tokenizer needs a hundred times a text's size in RAM."""

Row = TypeVar("Row")


def token_batches(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    """The indices of the rows in each batch, longest first. No row is padded to much more than twice its length."""
    if batch_size < 1:
        raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            longest = lengths[batch[0]]
            is_full = (len(batch) + 1) * max(longest, ROW_TOKENS) > batch_size * ROW_TOKENS
            if is_full or longest > 2 * lengths[index] + FREE_PADDING:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def chunks(rows: Iterable[Row], size_of: Callable[[Row], int]) -> Iterator[list[Row]]:
    """The rows in their order. `size_of` gives a row's characters, or anything else that takes as much RAM."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += size_of(row)
        if len(chunk) >= CHUNK_ROWS or size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
