"""Finding added tokens in a corpus whose other symbols are only looked up."""

import re
from collections.abc import Callable, Iterable

from tokenizers import AddedToken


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
