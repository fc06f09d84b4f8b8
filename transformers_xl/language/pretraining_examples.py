"""XLNet's pretraining examples, cut from streams (Yang et al., section 2.5), or one for each row."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..modeling.checks import IGNORE_INDEX
from .corpus import Corpus
from .permutation import Integers, PermutationCollator
from .streams import Objective, Place

SEPARATORS = 3
UNRELATED_TRIES = 8


@dataclass(frozen=True)
class PermutationObjective(Objective):
    """An example is `collator.reuse_len` tokens of the stream, then A `<sep>` B `<sep>` `<cls>`.

    A continues the stream, and B continues A half of the time. The stream moves on by `reuse_len`, and only that first
    part enters the memory. With `bi_data`, the second half of each batch reads the first half's streams backwards.
    If the vocabulary lacks `<sep>` or `<cls>`, there is no pair: the whole example is tokens of the stream.

    Args:
        collator: Chooses the targets and the order.
        seq_len: Tokens in an example.
        bi_data: Half of each batch is reversed text.
    """

    collator: PermutationCollator
    seq_len: int
    bi_data: bool = False

    def __post_init__(self) -> None:
        reuse_len, perm_size = self.collator.reuse_len, self.collator.perm_size
        rest = SEPARATORS + 2 if self._has_pairs else 0
        if not 0 < reuse_len <= (most := self.seq_len - rest):
            raise ValueError(f"reuse_len must lie between 1 and seq_len - {rest} = {most}, not {reuse_len}.")
        if perm_size and perm_size > max(reuse_len, self.seq_len - reuse_len):
            raise ValueError(f"perm_size {perm_size} exceeds both parts of an example (reuse_len is {reuse_len}).")

    @property
    def _has_pairs(self) -> bool:
        return len(self.collator.separators) == 2

    @property
    def _text_len(self) -> int:
        return self.seq_len - SEPARATORS * self._has_pairs

    def steps(self, tokens: int, all_rows: int) -> int:
        return (self._row_len(tokens, all_rows) - self._text_len) // self.collator.reuse_len + 1

    def batch(self, corpus: Corpus, place: Place) -> dict[str, Any]:
        if not self.bi_data:
            examples = [self._example(corpus, place, row, False) for row in place.rows]
        elif len(place.rows) % 2:
            raise ValueError(f"bi_data needs an even batch size for each process, not {len(place.rows)}.")
        else:
            rows = range(place.rows.start // 2, place.rows.stop // 2)
            examples = [self._example(corpus, place, row, backwards) for backwards in (False, True) for row in rows]
        # These go with the batch and not into the config, where they would spoil fine-tuning and inference.
        return self.collator(examples) | {
            "use_mems": True,
            "reuse_len": self.collator.reuse_len,
            "bi_data": self.bi_data,
        }

    def for_evaluation(self) -> "PermutationObjective":
        return replace(self, bi_data=False)

    def _row_len(self, tokens: int, all_rows: int) -> int:
        return tokens // max(1, all_rows // 2 if self.bi_data else all_rows)

    def _example(self, corpus: Corpus, place: Place, row: int, backwards: bool) -> dict[str, Any]:
        random = np.random.default_rng([*place.seed, row, backwards, place.step])
        reuse_len, text_len = self.collator.reuse_len, self._text_len
        row_len, offset = self._row_len(len(corpus), place.all_rows), place.step * reuse_len
        start = row * row_len + (row_len - offset - text_len if backwards else offset)
        text, boundaries = _read(corpus, start, text_len, backwards)
        if not self._has_pairs:
            return {"input_ids": text, "seed": random.integers(2**62), "backwards": backwards}

        cuts = boundaries[boundaries > reuse_len]
        cut = int(random.choice(cuts) if len(cuts) else random.integers(reuse_len + 1, text_len))
        second = text[cut:]
        if random.random() < 0.5:
            second = _unrelated(corpus, start, text_len, random, backwards, len(second))
        sep, cls = self.collator.separators
        return {
            "input_ids": np.concatenate([text[:cut], [sep], second, [sep, cls]]),
            "token_type_ids": np.repeat([0, 1, 2], [cut + 1, len(second) + 1, 1]),
            "seed": random.integers(2**62),
            "backwards": backwards,
        }


def _read(corpus: Corpus, start: int, length: int, backwards: bool) -> tuple[Integers, Integers]:
    """Tokens in reading order, and the offsets inside them at which one sentence gives way to another."""
    span = slice(start, start + length)
    boundaries = 1 + np.flatnonzero(corpus.starts_line(span)[1:])
    return (corpus[span][::-1], length - boundaries[::-1]) if backwards else (corpus[span], boundaries)


def _unrelated(
    corpus: Corpus, avoided: int, window: int, random: np.random.Generator, backwards: bool, length: int
) -> Integers:
    """Text from elsewhere, from the start of a sentence if one is near. A copy of the example would give it away."""
    starts = random.integers(len(corpus) - window + 1, size=UNRELATED_TRIES)
    start = next((start for start in starts if abs(start - avoided) > 4 * window), starts[0])
    text, boundaries = _read(corpus, int(start), window, backwards)
    first = boundaries[0] if len(boundaries) and boundaries[0] + length <= window else 0
    return text[first : first + length]


class RowObjective(Objective):
    """Each document of a corpus is an example. One of more than `seq_len` tokens gives a random window of that length.

    Args:
        collator: Chooses the targets and the order.
        seq_len: The most tokens in an example.
        corpus: The one whose documents are read.
        shuffle: Read them in another order in each epoch.
        pad_token_id: Left out wherever it occurs, since the rows of an array come padded.
    """

    def __init__(
        self, collator: PermutationCollator, seq_len: int, corpus: Corpus, shuffle: bool, pad_token_id: int | None
    ) -> None:
        if seq_len < 1:
            raise ValueError(f"seq_len must be at least 1, not {seq_len}.")
        self.collator, self.seq_len, self.shuffle, self.pad_token_id = collator, seq_len, shuffle, pad_token_id
        starts = [span.start + np.flatnonzero(corpus.starts_document(span)) for span in corpus.blocks()]
        self.edges = np.concatenate([*starts, [len(corpus)]])
        self.count = len(self.edges) - 1

    def steps(self, tokens: int, all_rows: int) -> int:
        return -(-self.count // all_rows)

    def batch(self, corpus: Corpus, place: Place) -> dict[str, Any]:
        numbers = place.step * place.all_rows + np.array(place.rows)
        documents = numbers % self.count
        documents = _order(self.count, place.seed)[documents] if self.shuffle else documents
        batch = self.collator([self._example(corpus, int(document), place) for document in documents])
        batch["labels"][numbers >= self.count] = IGNORE_INDEX  # They only fill the epoch's last batch.
        return batch | {"use_mems": False, "bi_data": False}

    def for_evaluation(self) -> "RowObjective":
        raise ValueError("Held-out rows need a RowObjective of their own.")

    def _example(self, corpus: Corpus, document: int, place: Place) -> dict[str, Any]:
        random = np.random.default_rng([*place.seed, document])
        ids = corpus[self.edges[document] : self.edges[document + 1]]
        is_token = ids != self.pad_token_id
        ids = ids[is_token] if is_token.any() else ids[:1]
        first = random.integers(max(0, len(ids) - self.seq_len) + 1)
        ids = ids[first : first + self.seq_len]
        return {"input_ids": ids, "attention_mask": int(is_token.any()), "seed": random.integers(2**62)}


@lru_cache(1)
def _order(count: int, seed: tuple[int, int]) -> Integers:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[0])).permutation(count)
