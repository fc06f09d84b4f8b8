"""The steps of XLNet's original tokenization that a `tokenizers` pipeline cannot express."""

import json
import re
from typing import Any

from tokenizers import Encoding, Tokenizer

from .batch_encoder import BatchEncoder, Text

WORD_START, UNKNOWN = "▁", "<unk>"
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


class OriginalEncoder(BatchEncoder):
    """Encodes as XLNet's authors did.

    The original first segments the text, then re-segments each piece such as `▁2000,` without its comma. The backend's
    penalty on those pieces only comes close to that. It also makes one `<unk>` of a run of them, shortens the second
    text of a pair on a tie, and takes a blank second text for none.
    """

    @staticmethod
    def plain_state(state: dict[str, Any]) -> dict[str, Any]:
        """With the scores that Sentence Piece has."""
        if state["model"]["type"] == "Unigram":
            state["model"]["vocab"] = with_comma_penalty(state["model"]["vocab"], penalised=False)
        return state

    def encode_batch(self, inputs: list[Any], add_special_tokens: bool, is_pretokenized: bool) -> list[Encoding]:
        if not is_pretokenized:
            inputs = [item[0] if _has_blank_second_text(item) else item for item in inputs]
        return super().encode_batch(inputs, add_special_tokens, is_pretokenized)

    def may_differ(self, encoding: Encoding) -> bool:
        truncation = self.backend.truncation
        if truncation and len(encoding) >= truncation["max_length"]:
            return True
        return bool(_DIGIT_COMMA.search("".join(encoding.tokens)) or self._repeated_unknowns(encoding))

    def encode_text(self, plain: Tokenizer, text: Text, type_id: int) -> Encoding:
        encoding = super().encode_text(plain, text, type_id)
        ids, offsets = encoding.ids, encoding.offsets
        commas = {index for index, piece in enumerate(encoding.tokens) if _is_digit_comma(piece)}
        commas = {index for index in commas if self.backend.id_to_token(ids[index]).endswith(",")}  # Not <unk>.
        repeats = set()
        for index in self._repeated_unknowns(encoding) if isinstance(text, str) else ():  # Words keep their own.
            sources = [text[start:stop] for start, stop in offsets[index - 1 : index + 1]]
            if plain.encode_special_tokens or UNKNOWN not in sources:  # A special token stands alone.
                repeats.add(index)
        if not (type_id or commas or repeats):
            return encoding
        state = json.loads(encoding.__getstate__())  # The pickled state is the only way to edit an `Encoding`.
        state |= {"type_ids": [type_id] * len(encoding), "sequence_ranges": {}}
        for index in sorted(commas | repeats, reverse=True):
            start, stop = state["offsets"][index]
            pieces, offsets = self._split(state["tokens"][index], start, stop) if index in commas else ([], [])
            if index in repeats:
                state["offsets"][index - 1][1] = stop
            parts = {"tokens": pieces, "ids": list(map(self._id, pieces)), "offsets": offsets}
            for name in _BY_TOKEN:
                state[name][index : index + 1] = parts.get(name, [state[name][index]] * len(pieces))
        amended = Encoding()
        amended.__setstate__(json.dumps(state).encode())
        return amended

    def fit_pair(self, first: Encoding, second: Encoding, room: int) -> list[Encoding]:
        """Drop tokens from the longer text, and from the second on a tie, until both fit."""
        if len(first) + len(second) > room > 0:
            keep_second = min(len(second), max(room // 2, room - len(first)))
            stride, direction = self.backend.truncation["stride"], self.backend.truncation["direction"]
            for side, length in ((first, room - keep_second), (second, keep_second)):
                if length >= len(side):
                    continue
                if stride >= length > 0:
                    raise ValueError(f"stride {stride} must be less than the {length} tokens kept of a text.")
                side.truncate(length, stride, direction)
        return [first, second] if len(second) else [first]

    def _repeated_unknowns(self, encoding: Encoding) -> list[int]:
        unknown, ids = self.backend.token_to_id(UNKNOWN), encoding.ids
        if ids.count(unknown) < 2:
            return []
        return [index for index in range(1, len(ids)) if ids[index - 1] == ids[index] == unknown]

    def _id(self, piece: str) -> int:
        return int(self.backend.token_to_id(UNKNOWN if self.backend.token_to_id(piece) is None else piece))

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
