"""Building the scope of a segment from its memory and padding."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..memory.recurrence import Memory
from ..tracing import is_tracing
from .masks import Scope


def scope_over(memory: Memory | None, hidden: Tensor, mask: Tensor | None, skip_padding: bool) -> Scope:
    """The unrestricted scope of a segment [B, T, C] after `memory`. `skip_padding`: padding takes up no distance."""
    batch, length = hidden.shape[:2]
    memory_len = 0 if memory is None else memory[0].shape[0]
    scope = Scope(memory_len, length, hidden.device)
    if mask is None and (memory is None or memory.attention_mask is None):
        return scope
    if mask is None:
        mask = hidden.new_ones(batch, length, dtype=torch.bool)
    key_mask = mask if memory is None else torch.cat([memory._mask().to(mask.device), mask], dim=1)
    if not is_tracing():
        if key_mask.all():
            return scope
        runs = (key_mask[:, 1:] > key_mask[:, :-1]).sum(dim=1) + key_mask[:, 0]
        skip_padding = skip_padding and bool((runs > 1).any())
    places = nn.functional.pad(key_mask.long().cumsum(dim=1), (1, 0)) if skip_padding else None
    return replace(scope, key_mask=key_mask, places=places)


def within_memory_length(scope: Scope) -> Scope:
    """`same_length` as TensorFlow has it: each query sees as far back as the first one can."""
    row_reach = None if scope.key_mask is None else scope.key_mask[:, : scope.memory_len].sum(dim=1)
    return replace(scope, reach=scope.memory_len, row_reach=row_reach)
