"""The likelihood of texts, under either model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..modeling.checks import IGNORE_INDEX
from ..tokenization.unknown_tokens import check_unknown_share, count_unknown

SEGMENT_LEN = 512


@dataclass(frozen=True)
class TextScore:
    log_prob: float
    """The sum over the scored tokens, in nats. It is NaN if most of the tokens are unknown."""
    tokens: int
    token_log_probs: list[float]
    unknown: float
    """The share of the tokens that the tokenizer did not know."""


def left_to_right_inputs(model_type: str, window: Tensor, real: Tensor | None = None) -> dict[str, Any]:
    """Inputs whose `losses` [B, T] are those of a window [B, 1 + T] of tokens, less its first.

    Transformer-XL predicts each token from the position before it. XLNet predicts it in place, in the identity
    factorization order, and has the window's first token in its memory.
    """
    labels = window[:, 1:] if real is None else window[:, 1:].masked_fill(~real, IGNORE_INDEX)
    if model_type != "xlnet":
        return {"input_ids": window[:, :-1], "shift_labels": labels, "attention_mask": real, "output_logits": False}
    batch, length = labels.shape
    return {
        "input_ids": window[:, 1:],
        "labels": labels,
        "attention_mask": real,
        "perm_mask": torch.ones(1, length, length, dtype=torch.bool, device=window.device).triu(),
        "target_positions": torch.arange(length, device=window.device).expand(batch, -1),
        "use_mems": True,
        "reuse_len": 0,
        "bi_data": False,
    }


@torch.no_grad()
def score(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: str | Sequence[str], batch_size: int = 16
) -> list[TextScore]:
    """Score each text from left to right. A text of any length is read in segments, with the model's memory.

    Every token is scored. Transformer-XL reads a line end first, since it predicts from the previous position; one
    whose vocabulary has none (enwik8, text8) reads a space.

    Args:
        model: Either model with its language-model head. Time is linear in a text's length, unless `config.mem_len`
            is None, as in the Hub's XLNet: each token then sees all before it, in quadratic time.
        tokenizer: Its tokenizer.
        texts: One text, or several.
        batch_size: How many texts to read at a time.
    """
    if not model.can_generate():
        raise ValueError(f"Scoring needs a language-model head, which {type(model).__name__} lacks.")
    if batch_size < 1:
        raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
    texts = [texts] if isinstance(texts, str) else list(texts)
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
    unknown = [count_unknown(tokenizer, text, row) for text, row in zip(texts, rows, strict=True)]
    check_unknown_share(sum(unknown) / max(1, sum(map(len, rows))), "these texts")
    start = _start_token(model, tokenizer)
    by_length = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    scores: dict[int, TextScore] = {}
    was_training = model.training
    try:
        model.eval()
        for first in range(0, len(rows), batch_size):
            chosen = by_length[first : first + batch_size]
            log_probs = _log_probs(model, [torch.tensor([start, *rows[index]]) for index in chosen])
            for index, row in zip(chosen, log_probs.tolist(), strict=True):
                row = row[: len(rows[index])]
                share = unknown[index] / max(1, len(row))
                scores[index] = TextScore(math.nan if share > 1 / 2 else sum(row), len(row), row, share)
    finally:
        model.train(was_training)
    return [scores[index] for index in range(len(rows))]


def _start_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    if model.config.model_type == "xlnet":
        return 0  # Never read.
    line_end = tokenizer.encode_lines([""])[0] if hasattr(tokenizer, "encode_lines") else []
    return int((line_end or tokenizer(" ", add_special_tokens=False)["input_ids"] or [0])[-1])


def _log_probs(model: PreTrainedModel, rows: list[Tensor]) -> Tensor:
    """[B, longest row - 1] for rows that each begin with a token that is not scored."""
    windows = pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
    parts, mems = [torch.zeros(len(rows), 0, device=model.device)], None
    for first in range(0, windows.shape[1] - 1, SEGMENT_LEN):
        window = windows[:, first : first + SEGMENT_LEN + 1]
        output = model(
            **left_to_right_inputs(model.config.model_type, window.clamp(min=0), window[:, 1:] >= 0), mems=mems
        )
        parts.append(-output.losses.to(model.device))
        mems = output.mems
    return torch.cat(parts, dim=1)
