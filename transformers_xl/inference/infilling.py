"""Filling several blanks jointly, which takes a model of every factorization order (Yang et al., section 2.6)."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..tokenization.original_encoding import WORD_START
from ..tokenization.unknown_tokens import UnknownTokens
from .batching import token_batches

_IN_WORD = r"[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff]"
"""An underscore beside one of these is part of a name. Scripts without spaces, such as Thai, are left out."""
BLANK = rf"(?<!{_IN_WORD})_+(?!{_IN_WORD})"
MAX_BLANKS, MAX_TOKENS, MAX_BEAMS = 256, 4096, 1024
BATCH_SIZE = 20
"""The default number of beams, so that a text of the usual length takes one call for each blank."""


@dataclass(frozen=True)
class Filling:
    text: str
    """The given text, with the tokens in its blanks."""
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
        text: The text, of at most 4,096 tokens and 256 blanks.
        top_k: How many fillings to return, at most 1,024.
        num_beams: The width of the search, at most 1,024.
    """
    if model.config.model_type != "xlnet" or not model.can_generate():
        raise ValueError(f"Filling blanks needs XLNet with its language-model head, not {type(model).__name__}.")
    if not 1 <= min(top_k, num_beams) <= max(top_k, num_beams) <= MAX_BEAMS:
        raise ValueError(
            f"top_k and num_beams must be at least 1 and at most {MAX_BEAMS:,}, not {top_k} and {num_beams}."
        )
    mask = str(tokenizer.mask_token)
    masked = re.sub(BLANK, mask, text)
    encoded = tokenizer(masked, return_tensors="pt", split_special_tokens=False, verbose=False)
    beams, segments = encoded["input_ids"].to(model.device), encoded["token_type_ids"].to(model.device)
    blanks = beams == tokenizer.mask_token_id
    positions = blanks[0].nonzero()[:, 0]
    if not 0 < len(positions) <= MAX_BLANKS:
        raise ValueError(f"The text must have 1 to {MAX_BLANKS} blanks, written _ or <mask>, but has {len(positions)}.")
    if beams.shape[1] > MAX_TOKENS:
        raise ValueError(f"The text has {beams.shape[1]:,} tokens, and the limit is {MAX_TOKENS:,}. Pass a part of it.")
    unknown, given = UnknownTokens.of(tokenizer), " ".join(masked.split(mask))
    unknown.check(unknown.share_in(given, tokenizer(given, add_special_tokens=False)["input_ids"]), "this text")

    order, totals = blank_inputs(blanks, jointly=True), torch.zeros(1, device=model.device)
    width = max(num_beams, top_k)
    for position in positions:
        found = []
        for chosen in token_batches([beams.shape[1]] * len(beams), BATCH_SIZE):
            rows, count = torch.tensor(chosen, device=model.device), len(chosen)
            targets = {"token_type_ids": segments.expand(count, -1), "target_positions": position.expand(count, 1)}
            logits = model(beams[rows], **targets, **order).logits[:, 0]
            log_probs = logits.float().log_softmax(dim=-1)[:, : len(tokenizer)].to(model.device)
            log_probs[:, tokenizer.all_special_ids] = -torch.inf
            candidates = (totals[rows, None] + log_probs).flatten()
            sums, best = candidates.topk(min(width, int(candidates.isfinite().sum())))
            found.append((sums, rows[best // log_probs.shape[1]], best % log_probs.shape[1]))
        sums, parents, tokens = map(torch.cat, zip(*found, strict=True))
        totals, best = sums.topk(min(width, len(sums)))
        beams = beams[parents[best]]
        beams[:, position] = tokens[best]

    fillings = []
    for ids, total in zip(beams[:top_k, positions].tolist(), totals.tolist(), strict=False):
        pieces = list(tokenizer.convert_ids_to_tokens(ids))
        fillings.append(Filling(_filled(masked.split(mask), pieces, tokenizer), pieces, ids, total))
    return fillings


def _filled(parts: list[str], pieces: list[str], tokenizer: PreTrainedTokenizerBase) -> str:
    """Put a piece between each two parts of the user's text. One that begins no word joins the word before it."""
    text, run = parts[0], []
    for index, (piece, following) in enumerate(zip(pieces, parts[1:], strict=True), start=1):
        run.append(piece)
        if following.strip(" ") or index == len(pieces):  # Neighbouring blanks may spell one word or one character.
            before = text if run[0].startswith(WORD_START) else text.rstrip(" ")
            text, run = before + tokenizer.convert_tokens_to_string(run) + following, []
    return text
