"""Splitting a corpus's lines into Transformer-XL's symbols as the authors' code does, and finding added tokens in them.

A `tokenizer` here is a `TransfoXLTokenizer`, whose settings say how.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tokenizers import AddedToken

from .counting import BYTE_SYMBOLS

_ASCII_WORD = re.compile(r"[^ \t\n\r\v\f]+")


class AddedTokenFinder:
    """Finds them where the backend does: the leftmost first, and of those the longest."""

    def __init__(self, tokens: Iterable[AddedToken], lower_case: bool) -> None:
        self._tokens = sorted(tokens, key=lambda token: -len(token.content))
        self._exact = {token.content for token in self._tokens}
        self._by_lower_case = {token.content.lower(): token.content for token in self._tokens}
        self._pattern = re.compile(f"({'|'.join(_pattern_of(token, lower_case) for token in self._tokens) or '(?!)'})")
        self.spans_words = any(len(token.content.split()) > 1 for token in self._tokens)

    def finds_any(self, text: str) -> bool:
        return bool(self._tokens and self._pattern.search(text))

    def symbols(self, text: str, split: Callable[[str], Iterable[str]]) -> list[str]:
        """The added tokens of a text, and between them what `split` makes of the rest."""
        symbols: list[str] = []
        for index, part in enumerate(self._pattern.split(text)):
            symbols += [self._token_for(part)] if index % 2 else split(part)
        return symbols

    def _token_for(self, match: str) -> str:
        bare = match if match in self._exact else match.strip()
        return bare if bare in self._exact else self._by_lower_case.get(bare.lower(), bare)


def _pattern_of(token: AddedToken, lower_case: bool) -> str:
    pattern = re.escape(token.content)
    pattern = f"(?i:{pattern})" if lower_case and token.normalized else pattern
    pattern = rf"(?<!\w){pattern}(?!\w)" if token.single_word else pattern
    return r"\s*" * token.lstrip + pattern + r"\s*" * token.rstrip


def sought_tokens(tokenizer: Any) -> Iterator[AddedToken]:
    """The added ones, less the protected words, which a lookup finds anyway, and the marks, which a corpus spells."""
    marks = (tokenizer.unk_token, tokenizer.eos_token, tokenizer.bos_token)
    for token in tokenizer.added_tokens_decoder.values():
        is_protected = tokenizer.unit == "word" and token.single_word and not token.normalized
        if token.content not in marks and not (is_protected and " " not in token.content):
            yield token


def line_symbols(tokenizer: Any, line: str, finder: AddedTokenFinder) -> Sequence[str]:
    """With the newline if that is a symbol, but without the marks around a line."""
    if tokenizer.unit != "word" and tokenizer.keep_newlines:
        line += "\n"
    elif tokenizer.unit != "word" and tokenizer.eos_token is not None:
        line = line.strip()
    symbols = plain_symbols(tokenizer, line)
    if not finder.finds_any(line):
        return symbols
    if tokenizer.unit == "word" and not finder.spans_words and all(symbol in tokenizer.sym2idx for symbol in symbols):
        return symbols
    return finder.symbols(line, lambda text: plain_symbols(tokenizer, text))


def plain_symbols(tokenizer: Any, text: str) -> Sequence[str]:
    """Its words, bytes or characters, without looking for added tokens."""
    text = text.lower() if tokenizer.lower_case else text
    if tokenizer.unit == "word":
        return _ASCII_WORD.findall(text) if tokenizer.corpus_split == "ascii_whitespace" else text.split()
    if tokenizer.unit == "byte":
        return [BYTE_SYMBOLS[byte] for byte in text.encode("utf-8", "surrogateescape")]
    return text if tokenizer.space_symbol is None else text.replace(" ", tokenizer.space_symbol)


def spelled_symbols(tokenizer: Any, line: str) -> Sequence[str]:
    """Those of a line that the authors' scripts wrote, such as `t h e _` or `116 104`."""
    if tokenizer.unit == "word":
        return plain_symbols(tokenizer, line)
    symbols = (line.lower() if tokenizer.lower_case else line).split()
    return [BYTE_SYMBOLS[int(byte)] for byte in symbols] if tokenizer.unit == "byte" else symbols
