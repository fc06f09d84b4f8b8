"""The steps of XLNet's original tokenization that a `tokenizers` pipeline cannot express."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from .batch_encoder import BatchEncoder, TextOrWords

WORD_START, UNKNOWN = "▁", "<unk>"
COMMA_PENALTY = 100
_DIGIT_COMMA = re.compile(r"\d,")
_BY_TOKEN = ("ids", "type_ids", "tokens", "words", "offsets", "special_tokens_mask", "attention_mask")

Segmenter = Callable[[str], list[str]]
"""Splits normalised text, in which `WORD_START` stands for a space, into pieces."""


class _Edit(NamedTuple):
    """New pieces, with their characters in the text, for the tokens from `first` up to `stop`."""

    first: int
    stop: int
    pieces: list[str]
    offsets: list[tuple[int, int]]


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

    Where two splits have nearly the same score, Sentence Piece's choice depends on how it rounds its float32 sum over
    the whole text. So a `segmenter`, which is Sentence Piece itself, checks the backend's split. That is ten times as
    fast as the backend.
    """

    def __init__(
        self, backend: Tokenizer, plain: Callable[[], Tokenizer], keeps_overflow: bool, segmenter: Segmenter | None
    ) -> None:
        super().__init__(backend, plain, keeps_overflow)
        vars(self).update(segmenter=segmenter)

    @staticmethod
    def plain_state(state: dict[str, Any]) -> dict[str, Any]:
        """With the scores that Sentence Piece has."""
        if state["model"]["type"] == "Unigram":
            state["model"]["vocab"] = with_comma_penalty(state["model"]["vocab"], penalised=False)
        return state

    def encode_batch(self, inputs: list[Any], add_special_tokens: bool, is_pretokenized: bool) -> list[Encoding]:
        if is_pretokenized:  # A word alone has no sum over a text to round.
            vars(self).update(segmenter=None)
        else:
            inputs = [item[0] if _has_blank_second_text(item) else item for item in inputs]
        return super().encode_batch(inputs, add_special_tokens, is_pretokenized)

    def may_differ(self, encoding: Encoding) -> bool:
        truncation = self.backend.truncation
        if truncation and len(encoding) >= truncation["max_length"]:
            return True
        if _DIGIT_COMMA.search("".join(encoding.tokens)) or self._repeated_unknowns(encoding):
            return True
        return any(self._other_splits(encoding))

    def encode_text(self, plain: Tokenizer, text: TextOrWords, type_id: int) -> Encoding:
        encoding = super().encode_text(plain, text, type_id)
        encoding = self._edited(encoding, list(self._other_splits(encoding)), type_id=0)
        edits = list(self._split_commas(encoding))
        if isinstance(text, str):  # Words keep their own unknown tokens.
            edits += self._joined_unknowns(encoding, text, plain.encode_special_tokens)
        return self._edited(encoding, sorted(edits), type_id)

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

    @cached_property
    def _added_ids(self) -> set[int]:
        """The tokens that the model did not produce. An unknown piece has the id of one, but keeps its own text."""
        return set(self.backend.get_added_tokens_decoder()) - {self._id(UNKNOWN)}

    def _other_splits(self, encoding: Encoding) -> Iterator[_Edit]:
        """Where Sentence Piece splits otherwise than the backend did."""
        if self.segmenter is None:
            return
        tokens, added = encoding.tokens, self._added_ids
        walls = [index for index, id_ in enumerate(encoding.ids) if id_ in added or tokens[index] == UNKNOWN]
        offsets = None
        for before, stop in pairwise([-1, *walls, len(tokens)]):
            own = tokens[before + 1 : stop]
            pieces = self.segmenter("".join(own)) if len(own) > 1 else own
            if pieces != own and "".join(pieces) == "".join(own):
                offsets = offsets or encoding.offsets
                for first, last, new in _differences(own, pieces):
                    first, last = before + 1 + first, before + 1 + last
                    yield _Edit(first, last, new, _spread(new, offsets[first][0], offsets[last - 1][1]))

    def _split_commas(self, encoding: Encoding) -> Iterator[_Edit]:
        commas = [(index, piece) for index, piece in enumerate(encoding.tokens) if _is_digit_comma(piece)]
        offsets = encoding.offsets if commas else []
        for index, piece in commas:
            if self.backend.token_to_id(piece) is not None:
                pieces = self._segment(WORD_START + piece[:-1].replace(WORD_START, ""))
                if not piece.startswith(WORD_START):
                    pieces = [part for part in (pieces[0].removeprefix(WORD_START), *pieces[1:]) if part]
                start, stop = offsets[index]
                yield _Edit(index, index + 1, [*pieces, ","], [*_spread(pieces, start, stop - 1), (stop - 1, stop)])

    def _joined_unknowns(self, encoding: Encoding, text: str, splits_special_tokens: bool) -> list[_Edit]:
        edits: list[_Edit] = []
        repeats = self._repeated_unknowns(encoding)
        offsets = encoding.offsets if repeats else []
        for index in repeats:
            sources = [text[start:stop] for start, stop in offsets[index - 1 : index + 1]]
            if splits_special_tokens or UNKNOWN not in sources:  # A special token stands alone.
                first = edits.pop().first if edits and edits[-1].stop == index else index - 1
                edits.append(_Edit(first, index + 1, [UNKNOWN], [(offsets[first][0], offsets[index][1])]))
        return edits

    def _repeated_unknowns(self, encoding: Encoding) -> list[int]:
        unknown, ids = self.backend.token_to_id(UNKNOWN), encoding.ids
        if ids.count(unknown) < 2:
            return []
        return [index for index in range(1, len(ids)) if ids[index - 1] == ids[index] == unknown]

    def _edited(self, encoding: Encoding, edits: list[_Edit], type_id: int) -> Encoding:
        """`edits` are in order, and do not overlap."""
        if not (type_id or edits):
            return encoding
        old = json.loads(encoding.__getstate__())  # The pickled state is the only way to edit an `Encoding`.
        old |= {"type_ids": [type_id] * len(encoding), "sequence_ranges": {}}
        new: dict[str, list[Any]] = {name: [] for name in _BY_TOKEN}
        done = 0
        for first, stop, pieces, offsets in edits:
            parts = {"tokens": pieces, "ids": list(map(self._id, pieces)), "offsets": offsets}
            for name, column in new.items():
                column += old[name][done:first] + parts.get(name, [old[name][first]] * len(pieces))
            done = stop
        amended = Encoding()
        amended.__setstate__(json.dumps(old | {name: new[name] + old[name][done:] for name in new}).encode())
        return amended

    def _id(self, piece: str) -> Any:
        found = self.backend.token_to_id(piece)
        return self.backend.token_to_id(UNKNOWN) if found is None else found

    def _segment(self, word: str) -> list[str]:
        return self.segmenter(word) if self.segmenter else [token.value for token in self.backend.model.tokenize(word)]


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[int, int, list[str]]]:
    """For two splits of one text: each stretch of `old` that differs, as its start and stop, with its new pieces."""
    new_cuts = {characters: index for index, characters in enumerate(accumulate(map(len, new), initial=0))}
    old_cuts = enumerate(accumulate(map(len, old), initial=0))
    shared = [(index, new_cuts[characters]) for index, characters in old_cuts if characters in new_cuts]
    for (first, new_first), (stop, new_stop) in pairwise(shared):
        if stop - first > 1 or new_stop - new_first > 1:
            yield first, stop, new[new_first:new_stop]


def _spread(pieces: list[str], start: int, stop: int) -> list[tuple[int, int]]:
    """Share the characters from `start` to `stop` among the pieces."""
    ends = accumulate((len(piece.removeprefix(WORD_START)) for piece in pieces[:-1]), initial=start)
    return list(pairwise([*(min(end, stop) for end in ends), stop]))


def _has_blank_second_text(item: Any) -> bool:
    return not isinstance(item, str) and len(item) == 2 and isinstance(item[1], str) and not item[1].strip()
