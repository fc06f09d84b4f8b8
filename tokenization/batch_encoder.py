"""Encoding the two texts of a pair one by one, for the inputs that the backend cannot be left alone with."""

from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import Encoding, Tokenizer

TextOrWords = str | Sequence[str]
MAX_COMBINATIONS = 64
"""To truncate a pair, the backend combines each overflowing part of one text with each of the other."""


class BatchEncoder:
    """Stands in for a `Tokenizer` while a batch is encoded, and truncates long pairs in linear time and memory."""

    def __init__(self, backend: Tokenizer, plain: Callable[[], Tokenizer], keeps_overflow: bool) -> None:
        vars(self).update(backend=backend, plain=plain, keeps_overflow=keeps_overflow)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.backend, name, value)

    @staticmethod
    def plain_state(state: dict[str, Any]) -> dict[str, Any]:
        """The serialised backend that encodes a text on its own."""
        return state

    def encode_batch(self, inputs: list[Any], add_special_tokens: bool, is_pretokenized: bool) -> list[Encoding]:
        long = {index for index, item in enumerate(inputs) if self._is_long_pair(_texts(item, is_pretokenized))}
        short = [item[0][:0] if index in long else item for index, item in enumerate(inputs)]
        encodings: list[Encoding] = self.backend.encode_batch(short, is_pretokenized, add_special_tokens)
        redo = [index for index, encoding in enumerate(encodings) if index in long or self.may_differ(encoding)]
        if not redo:
            return encodings
        truncation, padding, plain = self.backend.truncation, self.backend.padding, self.plain()
        plain.encode_special_tokens = self.backend.encode_special_tokens
        for index in redo:
            texts = _texts(inputs[index], is_pretokenized)
            sides = [self.encode_text(plain, text, type_id) for type_id, text in enumerate(texts)]
            if index in long:
                sides = _without_far_overflow(sides, truncation)
            if len(sides) == 2 and truncation and truncation["strategy"] == "longest_first":
                room = truncation["max_length"] - add_special_tokens * self.backend.num_special_tokens_to_add(True)
                sides = self.fit_pair(sides[0], sides[1], room)
            encodings[index] = self.backend.post_process(*sides, add_special_tokens=add_special_tokens)
        if padding and padding["length"] is None:  # The longest row may have grown.
            settings = {key: padding[key] for key in ("direction", "pad_id", "pad_type_id", "pad_token")}
            longest = max(map(len, encodings))
            for encoding in encodings:
                encoding.pad(longest, **settings)
        return encodings

    def may_differ(self, encoding: Encoding) -> bool:
        """Whether the backend's own result has to be made again, a text at a time."""
        return False

    def encode_text(self, plain: Tokenizer, text: TextOrWords, type_id: int) -> Encoding:
        """One whole text, without special tokens."""
        return plain.encode(text, None, not isinstance(text, str), False)

    def fit_pair(self, first: Encoding, second: Encoding, room: int) -> list[Encoding]:
        """The texts that go to the backend, which truncates them if they still have more than `room` tokens."""
        return [first, second]

    def _is_long_pair(self, texts: Sequence[TextOrWords]) -> bool:
        truncation = len(texts) == 2 and not self.keeps_overflow and self.backend.truncation
        if not truncation or truncation["strategy"] != "longest_first":
            return False
        return bool(len(texts[0]) * len(texts[1]) > MAX_COMBINATIONS * truncation["max_length"] ** 2)


def _texts(item: Any, is_pretokenized: bool) -> Sequence[TextOrWords]:
    """The one or two texts of an input."""
    is_pair = not isinstance(item, str) and len(item) == 2 and not (is_pretokenized and isinstance(item[0], str))
    return item if is_pair else [item]


def _without_far_overflow(sides: list[Encoding], truncation: dict[str, Any]) -> list[Encoding]:
    """Cut each text to what could fit. The longer stays the longer, so the backend keeps the same tokens of both."""
    shortest = min(map(len, sides))
    for side in sides:
        length = truncation["max_length"] + 1 + (len(side) > shortest)
        if length < len(side):
            side.truncate(length, 0, truncation["direction"])  # The next truncation replaces this one's overflow.
    return sides
