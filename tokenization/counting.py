"""Counting the symbols of a corpus, in RAM that grows with their number and not with the text, and what they show."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from transformers.convert_slow_tokenizer import bytes_to_unicode

from .word_rules import MARKERS, PLAIN_FORMS, word_normalizer, word_splitter

BYTE_SYMBOLS: Mapping[int, str] = bytes_to_unicode()
"""The printable stand-in for each byte, as all byte-level tokenizers write it."""
PAD = "<pad>"
SAMPLE_LINES, SAMPLE_CHARACTERS = 2000, 2**21
"""How much of a corpus is looked at to tell whether it comes split."""
PIECE = 2**12
"""Splitting by the rules takes a hundred times a text's size, so a longer line is split a piece at a time."""
_PUNCTUATED = re.compile(r"\w[,;!?](?!\S)|\w{3}\.\s*$|\S[，。、；！？।]")
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{4}|[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]{10}")
"""More than a usual word of Chinese or Japanese; or of Thai, Lao, Tibetan, Burmese or Khmer."""
LONG_WORD, MIN_RUN_ON_WORDS = 30, 10
_SPACE = re.compile(r"\s|\Z")
MARKER = re.compile(r"</?\w+>|\[[A-Z]+\]")
"""A symbol that is no text, such as `<UNK>`, `</S>` or the byte `<0xE6>`."""
MIN_CAPITALISED_SHARE = 0.02
"""About a third of a cased vocabulary has capitals. A few may be left in an uncased one, such as the `TM` of `™`."""


def count_vocabulary(lines: Iterable[str], unit: str, size: int | None) -> tuple[list[str], str, float]:
    """The symbols in id order, how the text was split, and the share of its tokens that `size` leaves out.

    Only that share is kept of them, since rare words may be names or phone numbers.
    """
    if unit == "byte":
        counts = Counter(dict.fromkeys(BYTE_SYMBOLS, 0))
        counts.update(chain.from_iterable(line.encode("utf-8", "surrogateescape") + b"\n" for line in lines))
        return [BYTE_SYMBOLS[byte] for byte, _ in counts.most_common()], "whitespace", 0.0
    if unit == "word":
        specials, (found, split) = ["<eos>", "<unk>"], _count_words(lines)
        _check_words_are_apart(found)
    else:
        specials, found, split = ["<unk>"], Counter(chain.from_iterable(line + "\n" for line in lines)), "whitespace"
    symbols = [symbol for symbol, _ in found.most_common() if symbol not in (*specials, PAD)]
    room = size - len(specials) - 1 if size else len(symbols)
    if size and room < 1:
        raise ValueError(f"A vocabulary of {size} has no room beside {', '.join([*specials, PAD])}.")
    left_out = sum(found[symbol] for symbol in symbols[room:])
    return [*specials, *symbols[:room], PAD], split, math.ceil(1000 * left_out / max(1, found.total())) / 1000


def _count_words(lines: Iterable[str]) -> tuple[Counter[str], str]:
    """The counts, and how the text was split: at `whitespace` if its punctuation stands apart, else by the `rules`."""
    pieces, sample, size = chain.from_iterable(map(_in_pieces, lines)), [], 0
    for piece in pieces:
        sample.append(piece)
        size += len(piece)
        if len(sample) == SAMPLE_LINES or size >= SAMPLE_CHARACTERS:
            break
    if not is_punctuated(sample):
        return Counter(chain.from_iterable(map(str.split, chain(sample, pieces)))), "whitespace"
    normalizer = word_normalizer({*MARKERS, *PLAIN_FORMS}, lower_case=False, as_wikitext=False)
    normalised = map(normalizer.normalize_str, chain(sample, pieces))
    split = word_splitter(as_wikitext=False).pre_tokenize_str
    return Counter(word for word, _ in chain.from_iterable(map(split, normalised))), "rules"


def is_punctuated(lines: Sequence[str]) -> bool:
    """Whether punctuation touches the words, as it does in running text."""
    return sum(len(_PUNCTUATED.findall(line)) for line in lines) > sum(len(line.split()) for line in lines) / 100


def _check_words_are_apart(counts: Mapping[str, int]) -> None:
    """Without spaces, each line or clause would be one "word", and no other text would have any of them."""
    words = {word: count for word, count in counts.items() if any(map(str.isalnum, word))}
    run_on = [word for word, count in words.items() if _UNSPACED.search(word) or (count == 1 and len(word) > LONG_WORD)]
    if sum(map(words.__getitem__, run_on)) > max(sum(words.values()) / 3, MIN_RUN_ON_WORDS):
        raise ValueError(
            f"The text has no spaces between its words, so {run_on[0][:40]!r} would be one word. "
            "Pass --tokenizer char or --tokenizer byte."
        )


def _in_pieces(line: str) -> Iterator[str]:
    start = 0
    while len(line) - start > PIECE and (space := _SPACE.search(line, start + PIECE)):
        yield line[start : space.start()]
        start = space.start()
    yield line[start:]


def is_lower_case(symbols: Iterable[str]) -> bool | None:
    """None if there are too few capitals to tell. A script without letter case needs no lower-casing."""
    cased = [symbol for symbol in symbols if symbol.lower() != symbol.upper() and not MARKER.fullmatch(symbol)]
    capitalised = sum(symbol != symbol.lower() for symbol in cased)
    return None if 0 < capitalised < MIN_CAPITALISED_SHARE * len(cased) else bool(cased) and not capitalised
