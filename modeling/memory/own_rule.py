"""The recurrence of a model that overrides `update_memory`. Its rule sees each row as if that were alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..attention.masks import Mask
from ..attention.segment import Segment
from ..checks import has_values, not_compiled
from ..padding import padding_first, take_positions
from .recurrence import LayerMemory, Recurrence

Rule = Callable[[int, Tensor, Tensor, int | None], Tensor]
UNEVEN_PADDING = (
    "The rows have read different numbers of tokens, and this model's layers do not keep them in step, so one "
    "attention mask cannot describe its mems. Run such rows in separate calls, without padding or resets, and "
    "train with empty_memory_rate=0."
)


class RuleRecurrence(Recurrence):
    """Layers may keep different lengths. They share the longest one's mask, and a shorter layer has the end of it."""

    def __init__(self, rule: Rule, mem_len: int | None, reuse_len: int, detach: bool) -> None:
        self.rule, self.mem_len, self.reuse_len, self.detach = rule, mem_len, reuse_len or None, detach
        self.keeps_memory, self.kept, self.next_mask, self.host_next_mask = mem_len != 0, [], None, None
        self.lengths: list[Tensor] = []
        """For each layer, the number of states [B] in each row, if the call has padding or resets."""

    def keep(self, memory: LayerMemory, context: Tensor, segment: Segment) -> None:
        if not self.keeps_memory:
            return
        states, mask = memory.all_states(context.detach() if self.detach else context, segment), segment.mask
        if mask.key_mask is None and mask.after_reset is None:
            kept = self._update(states[:, : mask.memory_len], states[:, mask.memory_len :])
        else:
            kept = self._update_each_row(states, mask)
        self.kept.append((kept.detach() if self.detach else kept).transpose(0, 1))

    def _update(self, old: Tensor, new: Tensor) -> Tensor:
        # A copy, since the rule may return or edit a view of the caller's own tensors.
        kept = self.rule(len(self.kept), old.clone(), new[:, : self.reuse_len].clone(), self.mem_len)
        if not isinstance(kept, Tensor) or kept.dim() != 3 or kept.shape[::2] != new.shape[::2]:
            found = list(kept.shape) if isinstance(kept, Tensor) else type(kept).__name__
            raise ValueError(f"update_memory must return a tensor [{len(new)}, length, {new.shape[2]}], not {found}.")
        return kept

    @not_compiled
    def _update_each_row(self, states: Tensor, mask: Mask) -> Tensor:
        """[B, M, C] with the padding on the left. Rows with as many old and new states go to the rule together."""
        if not has_values(states):
            raise ValueError("A model with its own update_memory cannot be traced or exported with padding or resets.")
        rules = [rule for rule in (mask.key_mask, mask.after_reset) if rule is not None]
        is_kept = torch.stack(rules).all(dim=0)
        states = take_positions(states, padding_first(is_kept))  # Each row now ends in its old and its new states.
        # A row that was reset starts as a first call does, which may be from zeros.
        zero_lens = is_kept.new_zeros(len(states)) if mask.zero_windows is None else mask.zero_windows[:, -1] >= 0
        counts = [part.sum(dim=1) for part in is_kept.split([mask.memory_len, mask.segment_len], dim=1)]
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, sizes in enumerate(torch.stack([*counts, zero_lens * mask.zero_len], dim=1).tolist()):
            groups.setdefault(tuple(sizes), []).append(row)
        by_row: dict[int, Tensor] = {}
        for (old_len, new_len, zero_len), rows in groups.items():
            _, old, new = states[rows].split([mask.key_len - old_len - new_len, old_len, new_len], dim=1)
            old = old.new_zeros(len(rows), zero_len, old.shape[2]) if zero_len else old
            by_row.update(zip(rows, self._update(old, new) if new_len else old, strict=True))
        kept = [by_row[row] for row in range(len(states))]
        self.lengths.append(torch.tensor([len(row) for row in kept], device=mask.device))

        longest = max(self.lengths, key=lambda lengths: int(lengths.max()))
        if not all(torch.equal(lengths, longest.clamp(max=lengths.max())) for lengths in self.lengths):
            raise ValueError(UNEVEN_PADDING)
        is_state = torch.arange(int(longest.max()), 0, -1, device=mask.device) <= longest[:, None]
        self.next_mask = None if is_state.all() else is_state
        return torch.nn.utils.rnn.pad_sequence(kept, batch_first=True, padding_side="left")
