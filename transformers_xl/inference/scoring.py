"""The likelihood of texts, under either model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, XLNetConfig

from ..modeling.checks import IGNORE_INDEX, HostCopy
from ..modeling.fast.cpu_ops import all_outputs
from ..modeling.heads.losses import precise
from ..modeling.long_rows import evaluation_lengths
from ..tokenization.unknown_tokens import UnknownTokens
from .batching import chunks, token_batches
from .ids import BareIds
from .infilling import MAX_TOKENS

SEGMENT_LEN = 512
"""For a model that records no length."""
MAX_LOGITS = 2**23
"""The softmax takes only so many positions at a time that it has this many logits, or `MIN_POSITIONS`."""
MIN_POSITIONS = 128
MAX_UNBOUNDED_CONTEXT = 2**16
"""The longest text for a model that remembers everything, and so takes quadratic time."""
_HEAD_ARGUMENTS = ("labels", "shift_labels", "output_logits")


@dataclass(frozen=True)
class TextScore:
    log_prob: float
    """The sum over the scored tokens, in nats. It is NaN if too many of the tokens are unknown."""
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
    model: PreTrainedModel,
    tokenizer: Any,
    texts: str | Sequence[str] | Sequence[Sequence[int]],
    batch_size: int = 16,
    bidirectional: bool = False,
) -> list[TextScore]:
    """Score each text from left to right. A text of any length is read in segments, as `evaluate` reads it.

    Every token is scored. Transformer-XL reads a line end first, since it predicts from the previous position; one
    whose vocabulary has none (enwik8, text8) reads a space. One without a tokenizer reads the first id, and
    scores the others.

    Args:
        model: Either model with its language-model head. Time is linear in a text's length, unless `config.mem_len`
            is None, as in the Hub's XLNet: each token then sees all before it, and a text may have 65,536 tokens.
        tokenizer: Its tokenizer, or None for token ids.
        texts: One text, or several. Without a tokenizer, each is a list of ids, or a text such as `7 14 21`.
        batch_size: How many texts to read at a time. Texts of more than 512 tokens go fewer at a time.
        bidirectional: Give each token's log-probability given all the other tokens of its text, whose sum is the
            pseudo-log-likelihood. It needs XLNet, which reads a text of up to 4,096 tokens once for each token.
    """
    if not model.can_generate():
        raise ValueError(f"Scoring needs a language-model head, which {type(model).__name__} lacks.")
    if bidirectional and model.config.attn_type != "bi":
        raise ValueError('Bidirectional scores need an XLNet with attn_type "bi". This model reads from left to right.')
    tokenizer = BareIds(model.config.vocab_size) if tokenizer is None else tokenizer
    listed: list[Any] = [texts] if isinstance(texts, str) else list(texts)
    encoded = (tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"] for chunk in chunks(listed, len))
    rows = list(chain.from_iterable(encoded))
    lengths = list(map(len, rows))
    if bidirectional and max(lengths, default=0) > MAX_TOKENS:
        raise ValueError(
            f"A text has {max(lengths):,} tokens, and the limit for bidirectional scores is {MAX_TOKENS:,}."
        )
    check_context(model, max(lengths, default=0))
    unknown = UnknownTokens.of(tokenizer)
    counts = list(map(unknown.count_in, listed, rows))
    unknown.check(sum(counts) / max(1, sum(lengths)), "these texts")
    if max(map(max, filter(None, rows)), default=0) >= model.config.vocab_size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {model.config.vocab_size}.")
    start = start_token(model, tokenizer)
    rows = [(row or [0]) if start is None else [start, *row] for row in rows]  # The first token is not scored.
    scores: dict[int, TextScore] = {}
    was_training = model.training
    try:
        model.eval()
        for chosen in token_batches(lengths, batch_size):
            windows = pad_sequence([torch.tensor(rows[index]) for index in chosen], True, -1).to(model.device)
            log_probs = (
                _given_all_others(model, windows[:, 1:], batch_size) if bidirectional else _log_probs(model, windows)
            )
            for index, row in zip(chosen, log_probs.tolist(), strict=True):
                row = row[: len(rows[index]) - 1]
                share = counts[index] / max(1, len(row))
                scores[index] = TextScore(math.nan if unknown.are_too_many(share) else sum(row), len(row), row, share)
    finally:
        model.train(was_training)
    return [scores[index] for index in range(len(rows))]


def _is_xlnet(model: PreTrainedModel) -> bool:
    """A subclass may have a `model_type` of its own."""
    return isinstance(model.config, XLNetConfig)


def check_context(model: PreTrainedModel, tokens: int) -> None:
    if _is_xlnet(model) and model.config.mem_len is None and tokens > MAX_UNBOUNDED_CONTEXT:
        raise ValueError(
            f"The text has {tokens:,} tokens, and the limit is {MAX_UNBOUNDED_CONTEXT:,} for a model whose memory "
            "keeps everything. Set mem_len in its config, or use `evaluate --file`."
        )


def start_token(model: PreTrainedModel, tokenizer: Any) -> int | None:
    """What the model reads before a text. Among bare ids, none is known to mean that."""
    if _is_xlnet(model):
        return 0  # Never read.
    if isinstance(tokenizer, BareIds):
        return None
    line_end = tokenizer.encode_lines([""])[0] if hasattr(tokenizer, "encode_lines") else []
    return int((line_end or tokenizer(" ", add_special_tokens=False)["input_ids"] or [0])[-1])


def _log_probs(model: PreTrainedModel, windows: Tensor) -> Tensor:
    """[B, L] for `windows` [B, 1 + L], whose rows begin with a token that is not scored, and are padded with -1."""
    lengths, kind = evaluation_lengths(model.config), "xlnet" if _is_xlnet(model) else "transfo-xl"
    step = lengths.pop("segment_len", SEGMENT_LEN)
    parts, mems = [torch.zeros(len(windows), 0, device=model.device)], None
    for first in range(0, windows.shape[1] - 1, step):
        window = windows[:, first : first + step + 1]
        inputs = left_to_right_inputs(kind, window.clamp(min=0), window[:, 1:] >= 0)
        is_token = inputs["attention_mask"]
        for_body = {name: value for name, value in inputs.items() if name not in _HEAD_ARGUMENTS}
        output = cast(Any, model.transformer)(**for_body, **lengths, mems=mems, return_dict=True)
        hidden, mems = output.last_hidden_state, output.mems
        losses = _losses(model, hidden[is_token.to(hidden.device)], window[:, 1:][is_token])
        parts.append(losses.new_zeros(is_token.shape).masked_scatter(is_token, -losses))
    return torch.cat(parts, dim=1)


def _given_all_others(model: Any, ids: Tensor, batch_size: int) -> Tensor:
    """[B, L] for `ids` [B, L] that are padded with -1. Each token is the target of its own copy of the text."""
    log_probs, length = torch.zeros(ids.shape, device=ids.device), ids.shape[1]
    places = (ids >= 0).nonzero()
    for chosen in token_batches([length] * len(places), batch_size):
        rows, targets = places[chosen].unbind(dim=1)
        is_target = torch.arange(length, device=ids.device) == targets[:, None]
        order = {"perm_mask": is_target[:, None].expand(-1, length, -1), "target_positions": targets[:, None]}
        texts = {"input_ids": ids[rows].clamp(min=0), "attention_mask": ids[rows] >= 0}
        hidden = model.transformer(
            **texts, **order, use_mems=False, bi_data=False, segment_len=-1, return_dict=True
        ).last_hidden_state
        log_probs[rows, targets] = -_losses(model, hidden[:, 0], ids[rows, targets]).float()
    return log_probs


def positions_at_once(model: Any) -> int:
    return int(max(MIN_POSITIONS, MAX_LOGITS // model.config.vocab_size))


def _losses(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """The losses [N] of `targets` [N] given `hidden` [N, C]. A head's own `forward` would hold all logits at once."""
    step = positions_at_once(model)
    # One tensor for all results: a small one kept from each step would stop malloc from reusing the logits' memory.
    losses = torch.empty(len(targets), dtype=precise(hidden[:0]).dtype, device=targets.device)
    for states, ids, part in zip(hidden.split(step), targets.split(step), losses.split(step), strict=True):
        if _is_xlnet(model):
            logits = precise(all_outputs(model.lm_loss, states))
            part.copy_(F.cross_entropy(logits, ids.to(logits.device), reduction="none"))
        else:
            part.copy_(model.crit(states[None], targets=HostCopy(ids[None]), both=True)[0][0])
    return losses
