"""A recommender's metrics, from the rank of each next token among all tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..modeling.checks import IGNORE_INDEX
from .scoring import positions_at_once

RANKING_METRICS = ("recall", "mrr", "ndcg")


def ranking_sums(logits: Tensor, targets: Tensor, top_k: int) -> Tensor:
    """The sums [3] of `RANKING_METRICS` over `logits` [N, V] and `targets` [N].

    A target that ties with other tokens gets the mean over all their ranks, as if ties were broken at random.
    """
    own = logits.gather(1, targets[:, None].to(logits.device))
    before, through = (is_ahead(logits, own).count_nonzero(dim=1).cpu() for is_ahead in (torch.gt, torch.ge))
    ranks = torch.arange(1, min(top_k, logits.shape[1]) + 1, dtype=torch.float64)
    gains = torch.stack([torch.ones_like(ranks), 1 / ranks, 1 / (ranks + 1).log2()], dim=1)
    up_to = torch.cat([gains.new_zeros(1, 3), gains.cumsum(dim=0)])
    gained = up_to[through.clamp(max=len(ranks))] - up_to[before.clamp(max=len(ranks))]
    return (gained / (through - before)[:, None]).sum(dim=0)


@contextmanager
def summing_ranks(model: Any, labels: Tensor, top_k: int, sums: Tensor) -> Iterator[None]:
    """Add to `sums` [3] the metrics of the call of `model` inside the block, which predicts `labels` [B, T].

    It notes the states that reach the softmax, and scores a few of them at a time, to bound the logits' memory.
    """
    is_adaptive, given = hasattr(model, "crit"), list[Tensor]()
    softmax = model.crit if is_adaptive else model.lm_loss
    with softmax.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0].detach())):
        yield
    is_scored, step = labels != IGNORE_INDEX, positions_at_once(model)
    with torch.no_grad():
        for states, targets in zip(given[0][is_scored].split(step), labels[is_scored].split(step), strict=True):
            sums += ranking_sums(softmax.log_prob(states) if is_adaptive else softmax(states), targets, top_k)
