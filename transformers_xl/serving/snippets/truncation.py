"""Cutting a text or a pair to the model's length. The tokenizer's own truncation is quadratic for long pairs."""

import numpy as np

from .base import Arrays
from .texts import take


def truncated(tokens: Arrays, settings: Arrays) -> Arrays:
    """Drop tokens from the longer text until the input fits."""
    special, first, second = (np.flatnonzero(tokens["side"] == side) for side in (-1, 0, 1))
    room, order = settings["max_length"] - len(special), -1 if settings["truncation_side"] == "left" else 1
    gets_odd_token = not settings["original_pairs"] and len(second) >= len(first)
    second = second[::order][: max((room + gets_odd_token) // 2, room - len(first))]
    return take(tokens, special, first[::order][: room - len(second)], second)
