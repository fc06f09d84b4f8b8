"""The steps of XLNet's original tokenization that a `tokenizers` pipeline cannot express."""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Encoding, Tokenizer

WORD_START = "▁"
COMMA_PENALTY = 100
_DIGIT_COMMA = re.compile(r"\d,")
_BY_TOKEN = ("ids", "type_ids", "tokens", "words", "offsets", "special_tokens_mask", "attention_mask")


def _is_digit_comma(piece: str) -> bool:
    return len(piece) > 1 and piece[-1] == "," and piece[-2].isdigit()


def with_comma_penalty(vocab: list[tuple[str, float]], penalised: bool) -> list[tuple[str, float]]:
    """Apply or lift the penalty by which XLNet's `tokenizer.json` keeps pieces such as `▁2000,` from being chosen."""
    return [
        (piece, score + COMMA_PENALTY * ((score < -COMMA_PENALTY) - penalised) if _is_digit_comma(piece) else score)
        for piece, score in vocab
    ]


def unpenalised_copy(backend: Tokenizer) -> Tokenizer:
    """A copy with the scores that Sentence Piece has, which neither truncates nor pads."""
    state = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    state["model"]["vocab"] = with_comma_penalty(state["model"]["vocab"], penalised=False)
    return Tokenizer.from_str(json.dumps(state))


class OriginalEncoder:
    """Stands in for a `Tokenizer` while a batch is encoded.

    The original first segments the text, then re-segments each piece such as `▁2000,` without its comma. The backend's
    penalty on those pieces only comes close to that. It also shortens the second text of a pair on a tie,
    and takes a blank second text for none.
    """

    def __init__(self, backend: Tokenizer, unpenalised: Callable[[], Tokenizer]) -> None:
        vars(self).update(backend=backend, unpenalised=unpenalised)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.backend, name, value)

    def encode_batch(self, inputs: list[Any], add_special_tokens: bool, is_pretokenized: bool) -> list[Encoding]:
        if not is_pretokenized:
            inputs = [item[0] if _has_blank_second_text(item) else item for item in inputs]
        encodings: list[Encoding] = self.backend.encode_batch(inputs, is_pretokenized, add_special_tokens)
        redo = [index for index, encoding in enumerate(encodings) if self._may_differ(encoding)]
        if not redo:
            return encodings
        truncation, padding = self.backend.truncation, self.backend.padding
        whole = self.unpenalised()
        whole.encode_special_tokens = self.backend.encode_special_tokens
        for index in redo:
            first, second = self._sides(whole, inputs[index], is_pretokenized)
            if second is not None and truncation and truncation["strategy"] == "longest_first":
                room = truncation["max_length"] - add_special_tokens * self.backend.num_special_tokens_to_add(True)
                _truncate_pair(first, second, room, truncation)
                second = second if len(second) else None
            encodings[index] = self.backend.post_process(first, second, add_special_tokens)
        if padding and padding["length"] is None:  # The longest row may have grown.
            settings = {key: padding[key] for key in ("direction", "pad_id", "pad_type_id", "pad_token")}
            longest = max(map(len, encodings))
            for encoding in encodings:
                encoding.pad(longest, **settings)
        return encodings

    def _may_differ(self, encoding: Encoding) -> bool:
        truncation = self.backend.truncation
        if truncation and len(encoding) >= truncation["max_length"]:
            return True
        return bool(_DIGIT_COMMA.search("".join(encoding.tokens)))

    def _sides(self, whole: Tokenizer, item: Any, is_pretokenized: bool) -> tuple[Encoding, Encoding | None]:
        """Encode the one or two texts of an input, each whole and on its own."""
        is_pair = not isinstance(item, str) and len(item) == 2 and not (is_pretokenized and isinstance(item[0], str))
        texts = item if is_pair else [item]
        sides = [whole.encode(text, None, is_pretokenized, False) for text in texts]
        sides = [self._amended(side, type_id) for type_id, side in enumerate(sides)]
        return sides[0], sides[1] if is_pair else None

    def _amended(self, encoding: Encoding, type_id: int) -> Encoding:
        """Split the digit-comma pieces. The pickled state is the only way to edit an `Encoding`."""
        found = [index for index, piece in enumerate(encoding.tokens) if _is_digit_comma(piece)]
        found = [index for index in found if self.backend.id_to_token(encoding.ids[index]).endswith(",")]  # Not <unk>.
        if not (type_id or found):
            return encoding
        state = json.loads(encoding.__getstate__())
        state["type_ids"] = [type_id] * len(encoding)
        for index in reversed(found):
            pieces, offsets = self._split(state["tokens"][index], *state["offsets"][index])
            parts = {"tokens": pieces, "ids": list(map(self.backend.token_to_id, pieces)), "offsets": offsets}
            for name in _BY_TOKEN:
                state[name][index : index + 1] = parts.get(name, [state[name][index]] * len(pieces))
        state["sequence_ranges"] = {}
        amended = Encoding()
        amended.__setstate__(json.dumps(state).encode())
        return amended

    def _split(self, piece: str, start: int, stop: int) -> tuple[list[str], list[tuple[int, int]]]:
        number = piece[:-1].replace(WORD_START, "")
        pieces = [token.value for token in self.backend.model.tokenize(WORD_START + number)]
        if not piece.startswith(WORD_START):
            pieces = [part for part in (pieces[0].removeprefix(WORD_START), *pieces[1:]) if part]
        offsets, end = [], start
        for part in pieces:
            begin, end = end, min(end + len(part.removeprefix(WORD_START)), stop - 1)
            offsets.append((begin, end))
        return [*pieces, ","], [*offsets, (stop - 1, stop)]


def _has_blank_second_text(item: Any) -> bool:
    return not isinstance(item, str) and len(item) == 2 and isinstance(item[1], str) and not item[1].strip()


def _truncate_pair(first: Encoding, second: Encoding, room: int, truncation: dict[str, Any]) -> None:
    """Drop tokens from the longer text, and from the second on a tie, until both fit."""
    if len(first) + len(second) <= room or room < 1:
        return
    keep_second = min(len(second), max(room // 2, room - len(first)))
    for side, length in ((first, room - keep_second), (second, keep_second)):
        if length < len(side):
            if truncation["stride"] >= length > 0:
                raise ValueError(f"stride {truncation['stride']} must be less than the {length} tokens kept of a text.")
            side.truncate(length, truncation["stride"], truncation["direction"])
