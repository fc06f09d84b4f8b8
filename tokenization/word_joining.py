"""Joining words into running text. An exported folder's code has a copy, so this uses only the standard library."""

import re
import unicodedata
from collections.abc import Iterable

MARKERS = {"@-@": "-", "@,@": ",", "@.@": "."}
"""WikiText's words for a hyphen within a word, and for a comma or a point within a number."""

PLAIN_FORMS = {**dict.fromkeys("„“”«»", '"'), "–": "-", "—": " - ", "…": "..."}
_CLOSES = re.compile(r"[,.?!:;”»…\\%}\])।॥،؛؟]+|'[^\W\d_].*")
_WIDE = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH")
_WIDE_PUNCTUATION = re.compile("[\u3001-\u3003\u3008-\u301f\uff01-\uff0f\uff1a-\uff1f]")


def join_words(words: Iterable[str]) -> str:
    """Undo the splitting: punctuation goes back to its word, and quotation marks open and close in turn."""
    parts: list[str] = []
    open_quotes: set[str] = set()
    previous, glued = "", True
    for word in words:
        left = right = False
        if word in MARKERS:
            word, left, right = MARKERS[word], True, True
        elif word in ('"', "'"):
            possessive = word == "'" and word not in open_quotes and previous.endswith("s")
            left = possessive or word in open_quotes
            right = not left
            open_quotes ^= set() if possessive else {word}
        elif word == "“" and "„" in open_quotes:  # It opens an English quotation, and closes a German one.
            left, open_quotes = True, open_quotes - {"„"}
        elif all(char in "([{¿¡“„«" or unicodedata.category(char) == "Sc" for char in word):
            left, right = _has_no_space(previous, word), True
            open_quotes |= {word} & {"„"}
        else:
            left = bool(_CLOSES.fullmatch(word)) or _has_no_space(previous, word)
        parts.append(word if glued or left else " " + word)
        previous, glued = word, right
    return "".join(parts)


def _has_no_space(before: str, after: str) -> bool:
    """Chinese and Japanese put none between their characters, beside a number, or around their punctuation."""
    if any(_WIDE_PUNCTUATION.match(word) for word in (before, after)):
        return True
    wide = [unicodedata.name(word[:1] or " ", "").startswith(_WIDE) for word in (before, after)]
    return all(wide) or (any(wide) and any(word.isdecimal() or word in PLAIN_FORMS for word in (before, after)))
