"""A long document as passages: its windows, the pooling of their logits, and the one that decided."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from .formats import Array, Outputs, Tokens, trimmed

TEXT_FIELDS = ("text", "text_pair")
SENTENCE_LEN = 32
"""Windows share at least this many tokens if they can, so that a sentence lies whole in one of them."""


class Evidence(TypedDict, total=False):
    label: str
    start: int | None
    end: int | None
    text: str | None
    field: str | None
    """For a pair: the text in which it lies."""


def window_spans(tokens: Tokens, max_length: int) -> list[Array]:
    """For each window, the positions that it does not share with all others. The windows have one length.

    The special tokens are in every window. So is the shorter text of a pair, such as a question, if it is short.
    """
    room, sides = max_length - len(tokens.at(-1)), (tokens.at(0), tokens.at(1))
    moving, (shorter, longer) = np.concatenate(sides), sorted(sides, key=len)
    if len(moving) <= room:
        return [moving]
    if len(shorter) <= room // 2:
        moving, room = longer, room - len(shorter)
    step = room - min(room // 2, max(SENTENCE_LEN, room // 4))
    starts = np.linspace(0, len(moving) - room, 1 - (room - len(moving)) // step).round().astype(int)
    return [moving[start : start + room] for start in starts]


def windows(tokens: Tokens, max_length: int) -> list[Tokens]:
    spans = window_spans(tokens, max_length)
    shared = np.setdiff1d(np.arange(len(tokens.ids)), np.concatenate(spans))
    return [tokens.take(shared, span) for span in spans]


def pooled(logits: Array, lengths: Array, pooling: str) -> Array:
    """[N, classes] -> [classes], as the models' classifiers pool in PyTorch."""
    whole: Array = logits.max(axis=0) if pooling == "max" else np.average(logits, 0, lengths).astype(logits.dtype)
    return whole


def by_window(outputs: Sequence[Outputs]) -> Array:
    return np.stack([output["logits"] for output in outputs])


def by_segment(output: Outputs) -> tuple[Array, Array]:
    """The logits [N, classes] and the lengths [N] of a text that was read with memory. A short one is one segment."""
    if (lengths := output.get("segment_lengths")) is None:
        return output["logits"][None], np.ones(1)
    return output["segment_logits"][lengths > 0], lengths[lengths > 0]


def no_evidence(texts: Sequence[str]) -> Evidence:
    nothing = Evidence(start=None, end=None, text=None)
    return nothing if len(texts) == 1 else nothing | {"field": None}


def passage(texts: Sequence[str], tokens: Tokens, span: Array) -> Evidence:
    """A window that holds the end of one text and the start of the other counts for the one that it has more of."""
    if not len(span):
        return no_evidence(texts)
    side = int(tokens.sides[span].mean() > 0.5)
    offsets = tokens.offsets[span[tokens.sides[span] == side]]
    start, end = trimmed(texts[side], offsets[0, 0], offsets[-1, 1])
    found = Evidence(start=start, end=end, text=texts[side][start:end])
    return found if len(texts) == 1 else found | {"field": TEXT_FIELDS[side]}


def deciding_window(spans: Sequence[Array], log_odds: Array) -> int | None:
    """The window with the highest `log_odds` [N] for a class. None if the rest of the text says much the same."""
    best = int(log_odds.argmax())
    if len(spans) == 1:
        return best
    is_apart = [span[-1] < spans[best][0] or span[0] > spans[best][-1] for span in spans]
    stands_out = not any(is_apart) or log_odds[best] - np.median(log_odds[is_apart]) > abs(log_odds[best]) / 2
    return best if stands_out else None
