"""XLNet's permutation objective with partial prediction (Yang et al., sections 2.3 and 2.5)."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..modeling.checks import IGNORE_INDEX

WORD_PUNCTUATION = set(string.punctuation) - set("'=>")
"""The marks that count as words of their own in the authors' code."""
MIN_WORD_STARTS = 1 / 4
"""Where a smaller share of the tokens begins a word, as in Chinese or a protein, a span may begin at any token."""
MIN_MARKED_PIECES = 1 / 20
"""A vocabulary is one of sub-words if this share of it has the mark of a word's start or continuation."""

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


def sample_spans(
    starts_word: Flags, count: int | None, random: np.random.Generator, context_per_token: float, max_span: int
) -> Flags:
    """Choose the positions [L] to predict: spans that begin at a word, each within a context proportional to it.

    A span of n tokens has a chance proportional to 1 / n. If the spans fall short of `count`, single tokens fill up.
    """
    length, chosen, cursor = len(starts_word), np.zeros(len(starts_word), bool), 0
    chances = 1 / np.arange(1, max_span + 1)
    while cursor < length and (missing := length if count is None else count - int(chosen.sum())) > 0:
        span = min(1 + int(random.choice(max_span, p=chances / chances.sum())), missing)
        context = max(1, int(span * context_per_token))
        before = int(random.integers(context))
        starts = cursor + before + np.flatnonzero(starts_word[cursor + before :])
        if not len(starts) or starts[0] + span >= length:
            break
        chosen[starts[0] : starts[0] + span] = True
        cursor = starts[0] + span + context - before
    while count is not None and chosen.sum() < min(count, length):
        chosen[random.integers(length)] = True
    return chosen


def sample_ranks(length: int, perm_size: int, random: np.random.Generator) -> Integers:
    """Each position's rank [L] in a factorization order: block after block, all blocks shuffled the same way."""
    positions = np.arange(length)
    return positions // perm_size * perm_size + random.permutation(perm_size)[positions % perm_size]


def permutation_mask(ranks: Integers, is_target: Flags, is_separator: Flags) -> Flags:
    """[L, L] true where position i may not see position j.

    Ordinary tokens come first in the order, and see each other. Targets and separators follow by rank, and see
    what comes before them. A separator also sees itself.
    """
    is_ordered = is_target | is_separator
    ranks = np.where(is_ordered, ranks, -1)
    mask: Flags = is_ordered & ((ranks + ~is_target)[:, None] <= ranks)
    return mask


@dataclass
class PermutationCollator:
    """Turns tokenized texts of any lengths into a batch for `XLNetLMHeadModel`. The inputs stay as they are.

    Args:
        tokenizer: Any Hugging Face tokenizer, or None for ids that have none.
        num_predict: Targets in each row. By default one token in about `mask_alpha / mask_beta + 1`, and at least one.
        perm_size: The order is shuffled within blocks of this size. By default the whole row is one block.
        reuse_len: This many first tokens enter the memory. They cannot see the rest of the row, which sees them all.
        mask_alpha, mask_beta: A span of n targets lies in a context of `n * mask_alpha / mask_beta` tokens.
        max_span: The longest span.
        seed: With one, the same ids always get the same targets and order, as evaluation needs. An example's own
            `seed` comes first. Without either, the draws follow `torch.manual_seed`.
    """

    tokenizer: Any
    num_predict: int | None = None
    perm_size: int | None = None
    reuse_len: int = 0
    mask_alpha: int = 6
    mask_beta: int = 1
    max_span: int = 5
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_predict", "perm_size", "mask_alpha", "mask_beta", "max_span"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")

    def for_evaluation(self) -> Self:
        """A collator that repeats its draws. `Trainer` evaluates with it."""
        return replace(self, seed=self.seed or 0)

    def __call__(self, examples: Sequence[Mapping[str, Any] | Sequence[int]]) -> dict[str, Any]:
        """The padded inputs, with `perm_mask`, `target_mapping` and `labels`.

        Args:
            examples: Each a tokenizer's output, or a list of ids.
        """
        rows = [example if isinstance(example, Mapping) else {"input_ids": example} for example in examples]
        length = max(len(row["input_ids"]) for row in rows)
        input_ids = np.full((len(rows), length), self._special_id("pad") or 0)
        segments, real = np.zeros_like(input_ids), np.zeros(input_ids.shape, bool)
        hidden, is_target = np.ones((len(rows), length, length), bool), np.zeros_like(real)
        for index, row in enumerate(rows):
            ids = np.asarray(row["input_ids"], dtype=np.int64)
            start = length - len(ids) if getattr(self.tokenizer, "padding_side", None) == "left" else 0
            span = slice(start, start + len(ids))
            input_ids[index, span], segments[index, span] = ids, row.get("token_type_ids", 0)
            real[index, span] = ~np.isin(ids, self._ids_of_padding) & np.asarray(row.get("attention_mask", 1), bool)
            kept = np.flatnonzero(real[index])
            random = np.random.default_rng(row["seed"] if "seed" in row else self._seed_for(input_ids[index, kept]))
            plan = self._plan(input_ids[index, kept], random, bool(row.get("backwards")))
            is_target[index, kept], hidden[index][np.ix_(kept, kept)] = plan

        target_mapping = np.zeros((len(rows), max(1, is_target.sum(axis=1).max()), length), np.float32)
        labels = np.full(target_mapping.shape[:2], IGNORE_INDEX)
        row_of, position = np.nonzero(is_target)
        slot = is_target.cumsum(axis=1)[row_of, position] - 1
        target_mapping[row_of, slot, position], labels[row_of, slot] = 1, input_ids[row_of, position]
        batch = {
            "input_ids": input_ids,
            "attention_mask": real.astype(np.int64),
            "perm_mask": hidden.astype(np.float32),
            "target_mapping": target_mapping,
            "labels": labels,
        }
        if any("token_type_ids" in row for row in rows):
            batch["token_type_ids"] = segments
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def _seed_for(self, ids: Integers) -> int | list[int]:
        return int(torch.randint(2**62, ())) if self.seed is None else [self.seed, *ids.tolist()]

    def _special_id(self, name: str) -> int | None:
        return getattr(self.tokenizer, f"{name}_token_id", None)

    @cached_property
    def _ids_of_padding(self) -> list[int]:
        """The pad token, unless it doubles as a token of the text. Only the mask can then say what is padding."""
        pad = self._special_id("pad")
        is_shared = pad is None or pad in map(self._special_id, ("eos", "unk"))
        return [] if pad is None or is_shared or pad not in self.tokenizer.added_tokens_decoder else [pad]

    @property
    def separators(self) -> list[int]:
        """The ids of `<sep>` and `<cls>`, as far as the vocabulary has them. They are never predicted."""
        return [found for found in map(self._special_id, ("sep", "cls")) if found is not None]

    def _plan(self, ids: Integers, random: np.random.Generator, backwards: bool) -> tuple[Flags, Flags]:
        """The targets [L] and the permutation mask [L, L] of one row without padding."""
        is_separator = np.isin(ids, self.separators)
        reused = self.reuse_len if self.reuse_len < len(ids) else 0
        parts = [slice(0, reused), slice(reused, len(ids))] if reused else [slice(0, len(ids))]
        is_target, hidden = np.zeros(len(ids), bool), np.zeros((len(ids), len(ids)), bool)
        hidden[:reused, reused:] = True
        for index, part in enumerate(parts):
            words = part.start + np.flatnonzero(~is_separator[part])[:: -1 if backwards else 1]
            count = self.num_predict and (self.num_predict + len(parts) - 1 - index) // len(parts)
            is_target[words] = self._spans(ids[words], count, random)
        if not is_target.any() and not is_separator.all():
            is_target[random.choice(np.flatnonzero(~is_separator))] = True
        for part in parts:
            size = part.stop - part.start
            ranks = sample_ranks(size, self.perm_size or max(size, 1), random)
            hidden[part, part] = permutation_mask(ranks, is_target[part], is_separator[part])
        return is_target, hidden

    def _spans(self, ids: Integers, count: int | None, random: np.random.Generator) -> Flags:
        starts = np.ones(len(ids), bool) if self.tokenizer is None else self._starts_word[ids]
        if count is None:  # No single tokens fill up, so the spans alone must reach the share, and the last token.
            starts = np.append(starts | (starts.sum() < MIN_WORD_STARTS * len(ids)), False)
        return sample_spans(starts, count, random, self.mask_alpha / self.mask_beta, self.max_span)[: len(ids)]

    @cached_property
    def _starts_word(self) -> Flags:
        """For each id. In a vocabulary of words, characters or items, every token is a word."""
        pieces = [piece or " " for piece in self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))]

        def is_common(mark: str) -> bool:
            return sum(piece.startswith(mark) and piece != mark for piece in pieces) > MIN_MARKED_PIECES * len(pieces)

        if "XLNet" in type(self.tokenizer).__name__ or is_common("▁") or is_common("Ġ"):
            firsts = "ĠĊ<" if is_common("Ġ") else "▁<"
            return np.array([piece[0] in firsts or piece in WORD_PUNCTUATION for piece in pieces])
        marks_continuations = is_common("##")
        return np.array([not (marks_continuations and piece.startswith("##")) for piece in pieces])
