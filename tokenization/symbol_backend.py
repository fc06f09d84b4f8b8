"""The `tokenizers` pipeline that splits running text for Transformer-XL, and marks its lines and pairs.

Each function sets a backend's own steps, so `tokenizer.json` gives the same ids without the Python class.
"""

import json
import re
from collections.abc import Container, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from .word_rules import word_normalizer, word_splitter

_NEWLINE = {"Regex": r"(?:(?<![ \t\r])[ \t\r]++)?\n[ \t\r]*+"}
_SPLIT_LINES = {"type": "Split", "pattern": {"String": "\n"}, "behavior": "Removed", "invert": False}
_BETWEEN_TEXTS = "between the texts"


def split_words(backend: Tokenizer, vocabulary: Container[str], lower_case: bool, as_wikitext: bool) -> None:
    backend.normalizer = word_normalizer(vocabulary, lower_case, as_wikitext)
    backend.pre_tokenizer = word_splitter(as_wikitext)


def split_at_whitespace(backend: Tokenizer, lower_case: bool, only_ascii: bool) -> None:
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase()] if lower_case else [])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[ \t\n\r\v\f]+" if only_ascii else r"\s+"), "removed")


def split_characters(
    backend: Tokenizer, lower_case: bool, keep_newlines: bool, space_symbol: str | None, as_bytes: bool
) -> None:
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if lower_case else []
    if not keep_newlines:
        steps.append(normalizers.Replace("\n", ""))
    if space_symbol is not None:
        steps.append(normalizers.Replace(" ", space_symbol))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    if space_symbol:
        backend.decoder = decoders.Sequence([decoders.Replace(space_symbol, " "), decoders.Fuse()])
    if as_bytes:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([to_bytes, backend.pre_tokenizer])
        backend.decoder = decoders.ByteLevel()


def set_line_marks(backend: Tokenizer, marks: Sequence[str], of_words: bool) -> None:
    """Turn each newline into the symbols `marks`. Without any, a newline is no symbol."""
    normalizer = backend.normalizer
    steps = _steps_of(normalizer, "normalizers")
    wanted = [step for step in steps if step.get("pattern") != _NEWLINE]
    if marks:
        content = "\n".join(["", *marks, ""]) if of_words else "".join(marks)
        after_lowercase = int(wanted[:1] == [{"type": "Lowercase"}])
        wanted.insert(after_lowercase, {"type": "Replace", "pattern": _NEWLINE, "content": content})
        _keep_whole(backend, "|".join(map(re.escape, marks)), of_words)
    if wanted != steps:
        backend.normalizer = _with_steps(normalizer, "normalizers", wanted)


def _keep_whole(backend: Tokenizer, marks: str, of_words: bool) -> None:
    """Words are split a line at a time, as those of a corpus are, so that no rule looks into the next line."""
    splitter = backend.pre_tokenizer
    steps, choice = _steps_of(splitter, "pretokenizers"), rf"\A(?:{marks})\z|" if of_words else f"{marks}|"
    rules = next((step["pattern"] for step in steps if step.get("behavior") == "Isolated"), None)
    if rules and not rules["Regex"].startswith(choice):
        rules["Regex"] = choice + rules["Regex"]
        backend.pre_tokenizer = _with_steps(splitter, "pretokenizers", [_SPLIT_LINES] * of_words + steps)


def _steps_of(part: Any, key: str) -> list[dict[str, Any]]:
    state = json.loads(part.__getstate__())
    return list(state.get(key, [state]))


def _with_steps(part: Any, key: str, steps: list[dict[str, Any]]) -> Any:
    part.__setstate__(json.dumps({"type": "Sequence", key: steps}).encode())
    return part


def set_pair_separator(backend: Tokenizer, separator_id: int | None) -> None:
    """Put this id between two texts, or none. Special tokens that the user has set up are left alone."""
    processor = backend.post_processor
    adds_tokens = backend.num_special_tokens_to_add(True) > 0
    if adds_tokens and _BETWEEN_TEXTS not in json.loads(processor.__getstate__()).get("special_tokens", {}):
        return
    if separator_id is not None:
        separator = {"id": _BETWEEN_TEXTS, "ids": [separator_id], "tokens": [backend.id_to_token(separator_id)]}
        backend.post_processor = processors.TemplateProcessing("$A", ["$A", _BETWEEN_TEXTS, "$B:1"], [separator])
    elif adds_tokens:
        backend.post_processor = processors.TemplateProcessing("$A", "$A $B:1")
