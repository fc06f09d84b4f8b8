"""The one check of how much of a text a tokenizer does not know. The exported predictor has a copy of this file.

A model predicts `<unk>` easily, so a text in an unknown language would get an excellent perplexity.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

MAX_UNKNOWN_SHARE = 1 / 3
JUDGED_CHARACTERS = 500


def judged_part(texts: Iterable[str]) -> str:
    """Enough of a row's texts to show their language."""
    return " ".join(text[:JUDGED_CHARACTERS] for text in texts if text.strip())


class UnknownTokens(NamedTuple):
    token: str | None = None
    token_id: int | None = None
    usual_share: float = 0.0
    """The share that is unknown even in the text that the vocabulary was made for."""
    is_of_words: bool = False

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        is_of_words = getattr(tokenizer, "unit", None) == "word"
        return cls(tokenizer.unk_token, tokenizer.unk_token_id, getattr(tokenizer, "cut_share", 0.0), is_of_words)

    def count_in(self, text: str, ids: Sequence[int]) -> int:
        """How many of a text's `ids` are unknown. A literal `<unk>` is not."""
        return max(0, ids.count(self.token_id) - text.count(self.token)) if self.token else 0

    def share_in(self, text: str, ids: Sequence[int]) -> float:
        return self.count_in(text, ids) / max(1, len(ids))

    def count_lost(self, text: str, encoding: Any) -> tuple[int, int]:
        """The unknown tokens of a task's input, and all its tokens.

        Sentence Piece gives one `<unk>` for a whole Chinese clause, which a few digits would outweigh. So it counts
        once for each letter.
        """
        spans = (span for id_, span in zip(encoding.ids, encoding.offsets, strict=True) if id_ == self.token_id)
        lost = [text[start:end] for start, end in spans if text[start:end].strip() != self.token]
        count = sum(1 if self.is_of_words else max(1, sum(map(str.isalpha, part))) for part in lost)
        return count, count + len(encoding.ids) - len(lost)

    def are_too_many(self, share: float) -> bool:
        """A vocabulary that usually knows little must still know half of that."""
        return share - self.usual_share > min(MAX_UNKNOWN_SHARE, (1 - self.usual_share) / 2)

    def check(self, share: float, name: str) -> None:
        if self.are_too_many(share):
            raise ValueError(
                f"The tokenizer does not know {share:.0%} of the tokens in {name}, so the results would mean nothing. "
                "Use a model for this language, or train one with --tokenizer char or --tokenizer byte."
            )
