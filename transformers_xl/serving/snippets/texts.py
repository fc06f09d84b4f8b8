"""Encoding the input of a task."""

from typing import Any

import numpy as np

from .base import Arrays


def as_arrays(encoding: Any) -> Arrays:
    """`side` is 0 in the first text, 1 in the second, and -1 at the special tokens around them."""
    return {
        "input_ids": np.array(encoding.ids, np.int64),
        "token_type_ids": np.array(encoding.type_ids, np.int64),
        "side": np.array([-1 if side is None else side for side in encoding.sequence_ids], np.int64),
        "offsets": np.array(encoding.offsets, np.int64).reshape(-1, 2),
    }


def take(tokens: Arrays, *positions: Any) -> Arrays:
    """The tokens at all these positions, in the order of the text."""
    chosen = np.sort(np.concatenate(positions))
    return {name: array[chosen] for name, array in tokens.items()}
