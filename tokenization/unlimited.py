"""Tokenizers for models without a length limit."""

from typing import Any

from transformers.tokenization_utils_base import TruncationStrategy
from transformers.tokenization_utils_tokenizers import TokenizersBackend
from transformers.utils.generic import PaddingStrategy

NO_LENGTH_LIMIT = 2**20
"""The `model_max_length` that stands for "no limit". transformers' 1e30 overflows wherever a caller passes it on."""


class UnlimitedTokenizer(TokenizersBackend):
    """Reads every spelling of "no limit" (-1, 1e30, `NO_LENGTH_LIMIT`) as such: nothing is cut or padded to it."""

    _tokenizer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        if _is_unlimited(self.model_max_length):
            self.model_max_length = self.init_kwargs["model_max_length"] = NO_LENGTH_LIMIT

    def _get_padding_truncation_strategies(self, *args: Any, **kwargs: Any) -> Any:
        padding, truncation, max_length, rest = super()._get_padding_truncation_strategies(*args, **kwargs)  # type: ignore[no-untyped-call]
        if max_length is None or not _is_unlimited(max_length):
            return padding, truncation, max_length, rest
        padding = PaddingStrategy.LONGEST if padding == PaddingStrategy.MAX_LENGTH else padding
        return padding, TruncationStrategy.DO_NOT_TRUNCATE, None, rest


def _is_unlimited(length: float) -> bool:
    return length < 0 or length == NO_LENGTH_LIMIT or length >= 2**31 - 1
