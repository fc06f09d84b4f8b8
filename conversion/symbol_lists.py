"""From a bare list of symbols to a tokenizer: its unit, its letter case, and the marks around each line.

Forks keep the authors' names for their own corpora, so the symbols count for more than the name.
"""

import re
from pathlib import Path
from typing import Any

from ..options.declaring import flag
from ..tokenization.counting import BYTE_SYMBOLS, MARKER, is_lower_case
from ..tokenization.damaged_files import refuse_lfs_pointer
from ..tokenization.pickled_vocabulary import PickledVocabulary
from ..tokenization.tokenization_transfo_xl import UNITS, TransfoXLTokenizer
from .checkpoint import ConversionError, Settings

BYTES_BY_NUMBER = {str(byte): symbol for byte, symbol in BYTE_SYMBOLS.items()}
ONE_BILLION_WORD_SIZES = (793_470, 793_471)
NO_MARK = "none"
_FIELDS = re.compile(r"[^ \t]+")
_LINE_MARK = re.compile(r"<(eos|bos|sos|/?s)>", re.IGNORECASE)
_SUB_WORD = re.compile(r"\+\w+\+?|\w+(\+|@@)|(##|▁)\w+")


def read_word_list(path: Path) -> list[str]:
    """A symbol on each line. What follows it, such as a count, is ignored, unless it is the symbol's id."""
    refuse_lfs_pointer(path)
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError:
        raise ConversionError(f"{path.name} is neither a list of words in UTF-8 nor named like a pickle.") from None
    rows = [row for line in lines if (row := _FIELDS.findall(line) if line.split("\t")[0] != " " else [" "])]
    if not rows:
        raise ConversionError(f"{path.name} is empty: it lists no symbol.")
    is_numbered = all(len(row) > 1 and row[0].isdecimal() and not row[1].startswith("-") for row in rows[:300])
    is_table = all(re.fullmatch(r'.+[,;|]"?\d+"?|"?\d+"?[,;|].+|".+"', row[0]) for row in rows[1:]) and len(rows) > 1
    if is_table or (is_numbered and not all(row[1].isdecimal() for row in rows[:300])):
        raise ConversionError(
            f"{path.name} is a table. Each line must begin with the bare symbol, in the order of ids."
        )
    numbers = [int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()]
    are_ids = sorted(numbers) in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    if are_ids and numbers != sorted(numbers, reverse=True):  # Falling numbers are counts.
        rows.sort(key=lambda row: int(row[1]))
    return list(dict.fromkeys(row[0] for row in rows))  # The authors' code skips a repeated symbol too.


def from_symbols(vocabulary: PickledVocabulary, path: Path, settings: Settings) -> TransfoXLTokenizer:
    symbols = vocabulary.symbols
    plain = [symbol for symbol in symbols if not MARKER.fullmatch(symbol)]
    unit = _unit(plain, vocabulary.dataset, path, settings)
    marks = _line_marks(symbols, vocabulary.dataset, path, settings)
    if unit == "byte":  # Its `lower_case` is on, but only ever saw the bytes' numbers.
        as_bytes = [BYTES_BY_NUMBER.get(symbol, symbol) for symbol in symbols]
        return TransfoXLTokenizer(as_bytes, "byte", keep_newlines=False, **marks)

    stated = vocabulary.lower_case
    if stated and not vocabulary.from_list and is_lower_case(plain) is False and any(map(str.isupper, plain)):
        stated = False  # Some forks no longer apply the setting, and these capitals were counted in the corpus.
    lower_case = settings.choose_case(is_lower_case(plain) if stated is None else stated, path)
    if unit == "char":
        # text8's commonest character is the `_` that stands for a space. Without any space, text may come split.
        space = None if " " in plain else "_" if "_" in (plain if vocabulary.dataset == "text8" else plain[:3]) else ""
        return TransfoXLTokenizer(symbols, "char", lower_case, space_symbol=space, keep_newlines="\n" in plain, **marks)
    has_other_spaces = vocabulary.from_python2 or any(len(symbol.split()) != 1 for symbol in plain)
    split = "ascii_whitespace" if has_other_spaces else "whitespace"
    tokenizer = TransfoXLTokenizer(symbols, "word", lower_case, split, **marks)
    # The rules for running text are those that made the authors' two English vocabularies. They suit no other.
    is_wikitext = "@-@" in symbols and not any(map(_SUB_WORD.fullmatch, plain[:20_000]))
    if vocabulary.dataset == "ptb" or not (is_wikitext or len(symbols) in ONE_BILLION_WORD_SIZES):
        tokenizer.protect_vocabulary()
    return tokenizer


def _unit(plain: list[str], dataset: str | None, path: Path, settings: Settings) -> str:
    fits = {"word": True, "char": all(len(s) == 1 for s in plain), "byte": BYTES_BY_NUMBER.keys() >= set(plain)}
    if fits["byte"] and dataset != "enwik8":
        settings.require("unit", f"The symbols of {path.name} are numbers up to 255. Pass --unit byte or --unit word.")
    unit: str = settings.choose("unit", "byte" if fits["byte"] else "char" if fits["char"] else "word", stored=True)
    if unit not in UNITS:
        raise ConversionError(f"--unit must be one of {', '.join(UNITS)}, not {unit!r}.")
    if not fits[unit]:
        raise ConversionError(f"--unit {unit} does not fit {path.name}: not each of its symbols is one {unit}.")
    return unit


def _line_marks(symbols: list[str], dataset: str | None, path: Path, settings: Settings) -> dict[str, Any]:
    """The authors' code ends a line with `<eos>`, or puts `<S>` on both sides. Nothing stores which it did."""
    present = [symbol for symbol in symbols if _LINE_MARK.fullmatch(symbol)]
    known = {"bos_token": NO_MARK, "eos_token": NO_MARK}
    if not settings.given.keys() & known.keys():
        if "<S>" in present and (dataset == "lm1b" or set(present) <= {"<S>", "</S>"}):
            known = dict.fromkeys(known, "<S>")
        elif "<eos>" in present and (dataset in ("wt103", "wt2", "ptb") or len(present) == 1):
            known["eos_token"] = "<eos>"
        elif present:
            raise ConversionError(
                f"{path.name} has {' and '.join(present)}, and does not say which of them mark a line. Pass "
                f"--eos-token, and --bos-token if lines began with one too. For no mark, pass --eos-token {NO_MARK}."
            )
    marks = {name: settings.choose(name, mark, stored=True) for name, mark in known.items()}
    for name, mark in marks.items():
        if mark != NO_MARK and mark not in symbols:
            raise ConversionError(f"{flag(name)} {mark} is not in {path.name}.")
    if marks["eos_token"] == NO_MARK and (marks["bos_token"] != NO_MARK or "<eos>" in symbols):
        raise ConversionError(f"With --bos-token, or with <eos> in {path.name}, --eos-token must name a symbol.")
    return {name: mark for name, mark in marks.items() if mark != NO_MARK}
