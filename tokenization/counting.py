"""Counting the symbols of a corpus, in RAM that grows with their number and not with the text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from transformers.convert_slow_tokenizer import bytes_to_unicode

from .word_joining import MARKERS, PLAIN_FORMS
from .word_rules import word_normalizer, word_splitter

BYTE_SYMBOLS: Mapping[int, str] = bytes_to_unicode()
"""The printable stand-in for each byte, as all byte-level tokenizers write it."""
SAMPLE_LINES, SAMPLE_CHARACTERS = 2000, 2**21
"""How much of a corpus is looked at to tell whether it comes split."""
PIECE = 2**12
"""Splitting by the rules takes a hundred times a text's size, so a longer line is split a piece at a time."""
_PUNCTUATED = re.compile(r"\w[,;!?](?!\S)|\w{3}\.\s*$|\S[，。、；！？।]")
_SPACE = re.compile(r"\s|\Z")


def count_words(lines: Iterable[str]) -> tuple[Counter[str], str]:
    """The counts, and how the text was split: at `whitespace` if its punctuation stands apart, else by the `rules`."""
    pieces, sample, size = chain.from_iterable(map(_in_pieces, lines)), [], 0
    for piece in pieces:
        sample.append(piece)
        size += len(piece)
        if len(sample) == SAMPLE_LINES or size >= SAMPLE_CHARACTERS:
            break
    punctuated = sum(len(_PUNCTUATED.findall(piece)) for piece in sample)
    if punctuated <= sum(len(piece.split()) for piece in sample) / 100:
        return Counter(chain.from_iterable(map(str.split, chain(sample, pieces)))), "whitespace"
    normalizer = word_normalizer({*MARKERS, *PLAIN_FORMS}, lower_case=False, as_wikitext=False)
    normalised = map(normalizer.normalize_str, chain(sample, pieces))
    split = word_splitter(as_wikitext=False).pre_tokenize_str
    return Counter(word for word, _ in chain.from_iterable(map(split, normalised))), "rules"


def count_characters(lines: Iterable[str]) -> Counter[str]:
    return Counter(chain.from_iterable(line + "\n" for line in lines))


def count_bytes(lines: Iterable[str]) -> Counter[str]:
    """All 256, by their stand-ins."""
    counts = Counter(dict.fromkeys(BYTE_SYMBOLS, 0))
    counts.update(chain.from_iterable(line.encode("utf-8", "surrogateescape") + b"\n" for line in lines))
    return Counter({BYTE_SYMBOLS[byte]: count for byte, count in counts.items()})


def _in_pieces(line: str) -> Iterator[str]:
    start = 0
    while len(line) - start > PIECE and (space := _SPACE.search(line, start + PIECE)):
        yield line[start : space.start()]
        start = space.start()
    yield line[start:]
