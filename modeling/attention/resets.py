"""`resets`: a row starts again inside a segment, and computes what a first call on the rest of it would."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from ..checks import HostCopy
from .masks import Mask


def with_resets(mask: Mask, flags: HostCopy | None, zero_len: int, window_follows_memory: bool) -> Mask:
    """Hide from each position everything before its latest reset. `flags` [B, T] is true at each new start.

    A model that starts from `zero_len` zero states sees those instead. It also sees them in a row whose memory is all
    padding, as `Memory.reset_rows` leaves it.
    """
    memory_len, length = mask.memory_len, mask.segment_len
    resets = None if flags is None or ((known := flags.read()) is not None and not known.any()) else flags.tensor
    all_rows_remember = mask.host_key_mask is not None and mask.host_key_mask[:, :memory_len].any(axis=1).all()
    if zero_len and memory_len and mask.key_mask is not None and not all_rows_remember:
        is_empty = ~mask.key_mask[:, :memory_len].any(dim=1, keepdim=True)
        at_start = is_empty & (torch.arange(length, device=mask.device) == 0)
        resets = at_start if resets is None else resets | at_start
    if resets is None:
        return mask

    # One more position, because XLNet may predict the token after the segment.
    starts = F.pad(resets.long(), (0, 1))
    is_token = torch.ones_like(starts[:, 1:]) if mask.key_mask is None else mask.key_mask[:, memory_len:].long()
    resets_so_far, tokens_before = starts.cumsum(dim=1), F.pad(is_token.cumsum(dim=1), (1, 0))
    # Entry n is the number of tokens before the n-th reset. A running maximum would not export to ONNX.
    at_resets = F.pad(torch.zeros_like(starts), (0, 1)).scatter_add(1, resets_so_far, tokens_before * starts)
    since_reset, follows_reset = tokens_before - at_resets.gather(1, resets_so_far), resets_so_far > 0

    old_window = mask.key_len + zero_len if mask.window is None else mask.window
    new_window = zero_len if window_follows_memory else old_window
    old_windows = torch.full_like(starts, old_window) if mask.query_windows is None else mask.query_windows
    mask = replace(
        mask,
        window=zero_len if window_follows_memory and zero_len > memory_len else mask.window,
        query_windows=torch.where(follows_reset, since_reset.clamp(max=new_window), old_windows),
        after_reset=F.pad(resets_so_far[:, :-1], (memory_len, 0)) == resets_so_far[:, -1:],
    )
    if not zero_len:
        return mask
    zero_windows = (since_reset + zero_len).clamp(max=new_window).masked_fill(~follows_reset, -1)
    return replace(_with_slot_for_zeros(mask), zero_len=zero_len, zero_windows=zero_windows)


def _with_slot_for_zeros(mask: Mask) -> Mask:
    """Put one slot of padding before the memory."""
    assert mask.after_reset is not None
    key_mask = torch.ones_like(mask.after_reset) if mask.key_mask is None else mask.key_mask
    return replace(
        mask,
        memory_len=mask.memory_len + 1,
        key_mask=F.pad(key_mask, (1, 0)),
        host_key_mask=None if mask.host_key_mask is None else np.pad(mask.host_key_mask, ((0, 0), (1, 0))),
        after_reset=F.pad(mask.after_reset, (1, 0)),
        position_ids=None if mask.position_ids is None else F.pad(mask.position_ids, (1, 0)),
    )
