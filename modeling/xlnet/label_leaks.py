"""Refusing batches in which XLNet can see the tokens that it must predict. Their loss falls to zero, and means nothing.

A masked-LM batch hides its targets in the input itself, and leaves about a tenth of them unchanged. So a few labels
that equal the input prove nothing.
"""

import torch
from torch import Tensor

from ..checks import IGNORE_INDEX
from ..long_rows import Rows
from .config import XLNetConfig

LEAK_MESSAGE = (
    "XLNet can see the tokens that it is asked to predict, so this loss would mean nothing. It is not a causal model: "
    "pass a perm_mask and a target_mapping for a factorization order, as PermutationCollator does. To train or score "
    "from left to right, use MemoryTrainer with NextTokenObjective, or transformers_xl.score. With "
    'attn_type="uni", a perm_mask that hides the diagonal, and target_positions for all tokens, do the same.'
)
TOO_MANY_FOR_CHANCE = 8
"""One masked-LM batch in a hundred million has this many targets, all unchanged."""


def sees_labels(
    config: XLNetConfig, rows: Rows, labels: Tensor, is_token: Tensor | None, targets: Tensor | None
) -> Tensor | None:
    """One boolean: whether the model can see its labels. A wrong shape gives None, and is reported by a later check."""
    input_ids, perm_mask = rows.input_ids, rows.perm_mask
    if input_ids is None or labels.shape != (input_ids if targets is None else targets).shape:
        return None
    (batch, length), device = input_ids.shape, input_ids.device
    if perm_mask is not None and perm_mask.shape not in ((batch, length, length), (1, length, length)):
        return None
    mask = torch.ones_like(input_ids, dtype=torch.bool) if is_token is None else is_token.to(device)
    causal, labels = config.attn_type == "uni", labels.to(device)
    hidden = None if perm_mask is None else perm_mask.to(device) != 0
    if targets is None and rows.input_q is None:
        return content_stream_leaks(input_ids, labels, mask, hidden, causal)
    targets = torch.arange(length, device=device).expand_as(input_ids) if targets is None else targets.to(device)
    depth = 1 if causal else config.n_layer  # No earlier position of a causal model has seen a target.
    return query_stream_leaks(input_ids, labels, targets, mask, hidden, depth)


def content_stream_leaks(
    input_ids: Tensor, labels: Tensor, attention_mask: Tensor, hidden: Tensor | None, causal: bool
) -> Tensor:
    """Whether `labels` [B, T] are those of a causal model: each position's own token, or a visible next token.

    `attention_mask` [B, T] is false at padding, and `hidden` [B or 1, T, T] is the `perm_mask`.
    """
    next_is_visible = attention_mask[:, 1:] & (not causal)
    if hidden is not None:
        next_is_visible = next_is_visible & ~hidden.diagonal(1, dim1=1, dim2=2)
    next_labels = labels[:, :-1].masked_fill(~next_is_visible, IGNORE_INDEX)
    own = _is_a_copy(input_ids, labels, attention_mask)
    return own | _is_a_copy(input_ids[:, 1:], next_labels, attention_mask[:, 1:])


def _is_a_copy(input_ids: Tensor, labels: Tensor, attention_mask: Tensor) -> Tensor:
    counted = (labels != IGNORE_INDEX) & attention_mask
    # Causal labels run to the end of the row, also where a prompt is left out. Masked-LM targets are scattered.
    runs_to_the_end = ((counted.cumsum(dim=1) > 0) & attention_mask == counted).all()
    is_no_chance = (counted.sum() >= TOO_MANY_FOR_CHANCE) | (runs_to_the_end & (counted.sum() >= 2))
    return is_no_chance & ((labels == input_ids) | ~counted).all()


def query_stream_leaks(
    input_ids: Tensor, labels: Tensor, targets: Tensor, attention_mask: Tensor, hidden: Tensor | None, n_layer: int
) -> Tensor:
    """Whether the targets [B, P] that can see their own position find their `labels` [B, P] there.

    A target also sees a token through any position that saw it in a lower layer.
    """
    length = input_ids.shape[1]
    counted = (labels != IGNORE_INDEX) & (targets >= 0) & (targets < length)
    own = targets.clamp(0, length - 1)
    sees_own = attention_mask.gather(1, own)
    if hidden is not None and n_layer == 1:
        sees_own = sees_own & ~hidden.diagonal(dim1=1, dim2=2).expand_as(input_ids).gather(1, own)
    elif hidden is not None:
        visible = attention_mask[:, None, :] & ~hidden
        one_step = (visible | torch.eye(length, dtype=torch.bool, device=visible.device)).float()
        reached = visible.gather(1, own[:, :, None].expand(-1, -1, length)).float()  # [B, P, T]
        for _ in range(n_layer - 1):
            reached = (reached @ one_step).clamp(max=1)
        sees_own = reached.gather(2, own[:, :, None])[:, :, 0] > 0
    exposed = counted & sees_own
    return exposed.any() & ((labels == input_ids.gather(1, own)) | ~exposed).all()
