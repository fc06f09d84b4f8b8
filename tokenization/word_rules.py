"""Splitting English text into words as WikiText was split (by Moses' conventions)."""

from collections.abc import Container

from tokenizers import Regex, normalizers, pre_tokenizers

from .word_joining import MARKERS, PLAIN_FORMS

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
