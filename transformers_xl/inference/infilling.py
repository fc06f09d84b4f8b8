"""Filling several blanks jointly, which takes a model of every factorization order (Yang et al., section 2.6)."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

MAX_BLANKS = 256
_BLANK = re.compile(r"(?<!\w)_+(?!\w)")


@dataclass(frozen=True)
class Filling:
    text: str
    tokens: list[str]
    token_ids: list[int]
    log_prob: float
    """Of all the blanks together."""


def blank_inputs(blanks: Tensor, jointly: bool) -> dict[str, Any]:
    """The factorization order for blanks [B, T]: the given tokens first, then the blanks.

    Jointly, each blank sees those to its left. Otherwise it sees none, as in a masked language model.
    """
    rank = blanks.long().cumsum(dim=1) * blanks if jointly else blanks.long()
    hidden = blanks[:, None, :] & (rank[:, :, None] <= rank[:, None, :])
    return {"perm_mask": hidden, "use_mems": False, "bi_data": False}


@torch.no_grad()
def fill_blanks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, top_k: int = 5, num_beams: int = 20
) -> list[Filling]:
    """The `top_k` likeliest ways to fill each `_` or `<mask>` with one token, found by beam search.

    Args:
        model: An `XLNetLMHeadModel`.
        tokenizer: Its tokenizer.
        text: The text with its blanks.
        top_k: How many fillings to return.
        num_beams: The width of the search.
    """
    if model.config.model_type != "xlnet" or not model.can_generate():
        raise ValueError(f"Filling blanks needs XLNet with its language-model head, not {type(model).__name__}.")
    if min(top_k, num_beams) < 1:
        raise ValueError(f"top_k and num_beams must be at least 1, not {top_k} and {num_beams}.")
    encoded = tokenizer(_BLANK.sub(str(tokenizer.mask_token), text), return_tensors="pt", split_special_tokens=False)
    beams, segments = encoded["input_ids"].to(model.device), encoded["token_type_ids"].to(model.device)
    blanks = beams == tokenizer.mask_token_id
    positions = blanks[0].nonzero()[:, 0]
    if not 0 < len(positions) <= MAX_BLANKS:
        raise ValueError(f"The text must have 1 to {MAX_BLANKS} blanks, written _ or <mask>, but has {len(positions)}.")

    order, totals = blank_inputs(blanks, jointly=True), torch.zeros(1, device=model.device)
    for position in positions:
        count = len(beams)
        output = model(
            beams, token_type_ids=segments.expand(count, -1), target_positions=position.expand(count, 1), **order
        )
        log_probs = output.logits[:, 0].float().log_softmax(dim=-1)[:, : len(tokenizer)].to(model.device)
        log_probs[:, tokenizer.all_special_ids] = -torch.inf
        candidates = (totals[:, None] + log_probs).flatten()
        totals, best = candidates.topk(min(max(num_beams, top_k), int(candidates.isfinite().sum())))
        beams = beams[best // log_probs.shape[1]]
        beams[:, position] = best % log_probs.shape[1]

    fillings = []
    for beam, total in zip(beams[:top_k], totals.tolist(), strict=False):
        ids = beam[positions].tolist()
        whole = str(tokenizer.decode(beam[: -tokenizer.num_special_tokens_to_add()]))
        fillings.append(Filling(whole, list(tokenizer.convert_ids_to_tokens(ids)), ids, total))
    return fillings
