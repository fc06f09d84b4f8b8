"""Splitting English text into words as WikiText was split (by Moses' conventions), and joining them again."""

import re
import unicodedata
from collections.abc import Container, Iterable

from tokenizers import Regex, normalizers, pre_tokenizers

APOSTROPHES = (("[\x00-\x08\x0e-\x1b]", ""), ("[`´‘‚’]", "'"), ("''", ' " '))
STOPS_INSIDE_QUOTES = (('",', ',"'), (r'"\.(?!\.)', '."'))
ABBREVIATIONS = (
    "[A-Z]|Adj|Adm|Adv|Asst|Bart|Bldg|Brig|Bros|Capt|Cmdr|Col|Comdr|Con|Corp|Cpl|DR|Drs?|Ens|Gen|Gov|Hon|Hosp|Hr|Insp"
    "|Lt|Maj|Messrs|Mlle|MM|Mme|MRS?|Mrs?|MS|Ms|Msgr|Nos|Nr|Op|Ord|Pfc|Ph|Prof|Pvt|Reps?|Res|[Rr]ev|Rs|Rt|Sens?|Sfc"
    "|Sgt|Sr|St|Supt|Surg|vs?|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
)
_ALNUM = r"\p{Alphabetic}\p{M}\p{Nd}"
_IN_WORD = rf"[{_ALNUM}.\-]"
_ENDS_WORD = rf"(?!{_IN_WORD})"
# Each match is cut out of the text around it. The first alternative that matches wins.
STANDS_ALONE = (
    r"@[-,.]@",
    r"\.{2,}",
    rf"(?<!{_IN_WORD})(?:{ABBREVIATIONS})\.{_ENDS_WORD}",  # Mr.
    rf"(?<!{_IN_WORD})(?:No|Art|pp)\.(?=\s+[0-9])",  # No. 5
    rf"(?<!{_IN_WORD})(?=[\d.]*+\p{{L}})[{_ALNUM}]++(?:\.[{_ALNUM}]++)++\.{_ENDS_WORD}",  # U.S.
    rf"\.{_ENDS_WORD}(?!\s+\p{{Ll}})",  # A full stop, unless the sentence goes on.
    rf"(?:(?<=\p{{L}})'\p{{L}}|(?<=\d)'s)[{_ALNUM}]*(?:\.(?=\s+\p{{Ll}}))?",  # didn 't
    r"(?<=\D)'|(?<=\d)'(?!\p{L})",
    r"(?<!\d),|,(?!\d)",
)
_WIKITEXT_CHARACTERS = rf"[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}\p{{Hangul}}]|[^{_ALNUM}\s.,'\-]"
_ANY_SCRIPT_CHARACTERS = rf"[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]\p{{M}}*|[^{_ALNUM}\s.,'\-\u200c\u200d]"
"""Korean words stay whole, a kana keeps its marks, and the joiners of Hindi and Persian stay in their words."""
MARKERS = {"@-@": "-", "@,@": ",", "@.@": "."}
"""WikiText's words for a hyphen within a word, and for a comma or a point within a number."""
PLAIN_FORMS = {**dict.fromkeys("„“”«»", '"'), "–": "-", "—": " - ", "…": "..."}
_CLOSES = re.compile(r"[,.?!:;”»…\\%}\])।॥،؛؟]+|'[^\W\d_].*")
_WIDE = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH")
_WIDE_PUNCTUATION = re.compile("[\u3001-\u3003\u3008-\u301f\uff01-\uff0f\uff1a-\uff1f]")


def word_normalizer(vocabulary: Container[str], lower_case: bool, as_wikitext: bool) -> normalizers.Normalizer:
    """Plain punctuation, and those of WikiText's markers that the vocabulary has.

    A vocabulary that we split keeps the quotation marks and dashes that it has, and their order.
    """
    plain = [(mark, form) for mark, form in PLAIN_FORMS.items() if as_wikitext or mark not in vocabulary]
    rules = [*APOSTROPHES, *plain, *STOPS_INSIDE_QUOTES * as_wikitext, ("@", " @ ")]
    for marker, mark in MARKERS.items():
        if marker in vocabulary:
            side = f"[{_ALNUM}]" if mark == "-" else r"\d"
            rules.append((f"(?<={side})[{mark}](?={side})", f" {marker} "))
    steps = [normalizers.Replace(Regex(pattern), content) for pattern, content in rules]
    return normalizers.Sequence([normalizers.Lowercase(), *steps] if lower_case else steps)


def word_splitter(as_wikitext: bool) -> pre_tokenizers.PreTokenizer:
    """A vocabulary that comes split needs WikiText's own rules. One that we split gets those for any script."""
    pattern = "|".join([*STANDS_ALONE, _WIKITEXT_CHARACTERS if as_wikitext else _ANY_SCRIPT_CHARACTERS])
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.WhitespaceSplit()])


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
