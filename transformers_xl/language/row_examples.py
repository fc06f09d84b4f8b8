"""XLNet's pretraining with one example for each row, without a sentence pair or a memory."""

from functools import lru_cache
from typing import Any

import numpy as np

from ..modeling.checks import IGNORE_INDEX
from .corpus import Corpus
from .permutation import Integers, PermutationCollator
from .streams import Objective, Place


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
