"""Starting a row afresh inside a segment, so that it computes what a first call on the rest would."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..tracing import has_values
from .masks import Mask


def with_resets(mask: Mask, resets: Tensor | None, zero_len: int, window_follows_memory: bool) -> Mask:
    """Hide from each position all that precedes the last true entry of `resets` [B, T] up to it.

    A model that starts from `zero_len` zero states sees those in its place. It also does so in a row whose memory is
    all padding, as `Memory.reset_rows` leaves it.
    """
    memory_len, length = mask.memory_len, mask.segment_len
    if zero_len and memory_len and mask.key_mask is not None:
        emptied = ~mask.key_mask[:, :memory_len].any(dim=1, keepdim=True)
        at_start = emptied & (torch.arange(length, device=mask.device) == 0)
        resets = at_start if resets is None else resets | at_start
    if resets is None or (has_values(resets) and not resets.any()):
        return mask

    # One more position, since XLNet may ask for the token after the segment.
    starts = F.pad(resets.long(), (0, 1))
    real = torch.ones_like(starts[:, 1:]) if mask.key_mask is None else mask.key_mask[:, memory_len:].long()
    resets_so_far, tokens_before = starts.cumsum(dim=1), F.pad(real.cumsum(dim=1), (1, 0))
    # The tokens before each reset, filed under its number. A sum, unlike a running maximum, exports to ONNX.
    at_resets = F.pad(torch.zeros_like(starts), (0, 1)).scatter_add(1, resets_so_far, tokens_before * starts)
    since_reset, is_reset = tokens_before - at_resets.gather(1, resets_so_far), resets_so_far > 0

    unlimited = mask.key_len + zero_len
    window = zero_len if window_follows_memory else unlimited if mask.reach is None else mask.reach
    before = torch.full_like(starts, unlimited if mask.reach is None else mask.reach)
    before = before if mask.query_reach is None else mask.query_reach
    return replace(
        mask,
        reach=zero_len if window_follows_memory and zero_len > memory_len else mask.reach,
        query_reach=torch.where(is_reset, since_reset.clamp(max=window), before),
        after_reset=F.pad(resets_so_far[:, :-1], (memory_len, 0)) == resets_so_far[:, -1:],
        zero_len=zero_len,
        zero_reach=(since_reset + zero_len).clamp(max=window).masked_fill(~is_reset, -1) if zero_len else None,
    )
