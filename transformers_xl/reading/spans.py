"""Raw text as words, and entities that are given as character offsets into it."""

from bisect import bisect_left, bisect_right
from typing import Any

from tokenizers import Regex, pre_tokenizers

_RAW_WORDS = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"[\p{Han}\p{So}]"), "isolated")]
)
"""Spaces part words, and each punctuation mark, emoji or Chinese character is one by itself."""
SPAN_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type"))


def raw_words(text: str) -> tuple[list[str], list[tuple[int, int]]]:
    """The words, and where each starts and ends. Training and prediction must split a text alike."""
    found = _RAW_WORDS.pre_tokenize_str(text)
    return [word for word, _ in found], [offsets for _, offsets in found]


def are_spans(text: object, cell: object) -> bool:
    """Whether a cell lists entities, and not a tag for each word."""
    return isinstance(cell, list) and (isinstance(cell[0], (list, dict)) if cell else isinstance(text, str))


def tagged_words(text: object, spans: list[Any], place: str) -> tuple[list[str], list[str]]:
    """The words of a text, and their BIO tags."""
    if not isinstance(text, str):
        raise ValueError(f"{place} has entities as offsets, so it needs its text in one piece. Pass --text-column.")
    words, offsets = raw_words(text)
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    tags = ["O"] * len(words)
    for start, end, label in dict.fromkeys(_span(span, len(text), place) for span in spans):
        first, stop = bisect_right(ends, start), bisect_left(starts, end)
        entity = f"{place} has the entity {text[start:end]!r} at {start} to {end}"
        if first >= stop or starts[first] < start or ends[stop - 1] > end:
            advice = "Offsets count characters from 0, and the end is not included."
            raise ValueError(f"{entity}, which is not made of whole words. {advice}")
        if set(tags[first:stop]) != {"O"}:
            raise ValueError(f"{entity}, which overlaps another. A word can have only one tag.")
        tags[first:stop] = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
    return words, tags


def _span(span: object, length: int, place: str) -> tuple[int, int, str]:
    """doccano writes `[start, end, label]` or an object. Label Studio's object has its label in a list."""
    fields = span
    if isinstance(span, dict):
        fields = [next((span[key] for key in keys if span.get(key) is not None), None) for keys in SPAN_KEYS]
    match fields:
        case [int(start), int(end), str(label) | [str(label)]] if 0 <= start < end <= length and label.strip():
            return start, end, label.strip()
    raise ValueError(f"{place} has the entity {span!r}. It needs a start and an end inside the text, and one label.")
