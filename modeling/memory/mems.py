"""`mems`: what one call hands to the next, and what users can do with it in between."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional as F

from ..checks import HostCopy
from .padding_marks import is_unedited, mask_from_marks, with_marks
from .storage import load_states, register_container, save_states


class Memory(Sequence[Tensor]):
    """The `mems` of both models: one [length, batch, d_model] tensor for each layer.

    It also knows which positions were padding, and in inference it holds a KV cache. It is a value, so it can be passed
    any number of times. It is not a `list`, because accelerate rebuilds each list in an output, which would drop the
    KV cache.

    Args:
        states: One tensor [length, batch, d_model] for each layer.
        attention_mask: [batch, length], false at padding. A row that is all padding starts again. By default, states
            that come from other `mems` keep their padding, and any other states have none.
    """

    _history: tuple[Tensor, Tensor] | None = None
    """After `generate`: its sequences [B, L], and how many columns [B] of each have been read."""

    def __init__(self, states: Iterable[Tensor], attention_mask: Tensor | None = None) -> None:
        self._states = list(states)
        self._mask = None if attention_mask is None else attention_mask.bool()
        self._knows_mask = attention_mask is not None
        # Private states were never handed out. They may share storage with other `mems`, and nobody can edit them.
        self._is_private = False
        self._kv_cache: Any = None
        self._host_mask: Any = None  # The mask's values, so that `generate` need not read them in every step.

    @classmethod
    def _private(
        cls, states: Iterable[Tensor], mask: Tensor | None, kv_cache: object = None, host_mask: object = None
    ) -> "Memory":
        memory = cls.__new__(cls)
        memory._states, memory._mask, memory._kv_cache = list(states), mask, kv_cache
        memory._knows_mask, memory._is_private, memory._host_mask = True, True, host_mask
        return memory

    @property
    def attention_mask(self) -> Tensor | None:
        """[batch, length], false at padding, or None if there is no padding."""
        self._host_mask = None  # The caller may edit the mask.
        if self._knows_mask:
            return self._mask
        mask = mask_from_marks(self._states)
        return None if (known := HostCopy(mask).read()) is not None and known.all() else mask

    def __len__(self) -> int:
        return len(self._states)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        return self._handed_out()[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._handed_out())

    def __repr__(self) -> str:
        return f"Memory({len(self)} layers of {list(self._states[0].shape) if self._states else []})"

    def __reduce__(self) -> tuple[Any, ...]:
        mask = self.attention_mask
        history = None if self._history is None else {"_history": self._history}
        return Memory, ([with_marks(states.detach(), mask) for states in self._states], mask), history

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Let `torch.stack(mems)` and similar functions work as they do on a list."""
        kwargs = kwargs or {}
        if not any(isinstance(arg, Memory) for arg in (*args, *kwargs.values())):
            raise TypeError(f"torch.{function.__name__} cannot take several mems. Memory.cat([a, b]) joins their rows.")

        def plain(arg: object) -> object:
            return list(arg) if isinstance(arg, Memory) else arg

        return function(*map(plain, args), **{name: plain(arg) for name, arg in kwargs.items()})

    def select_rows(self, rows: Tensor | Sequence[int]) -> "Memory":
        """The memory of some rows.

        Args:
            rows: Their indices, which may repeat, or one boolean for each row.
        """
        index = self._row_indices(rows)

        def select(part: Tensor) -> Tensor:
            return part.index_select(0, index.to(part.device))

        selected = self._changed(select, self.attention_mask)
        if self._history is not None:
            selected._history = select(self._history[0]), select(self._history[1])
        return selected

    def reset_rows(self, rows: Tensor | Sequence[int]) -> "Memory":
        """This memory with some rows emptied. The next call treats them as it would with no `mems` at all.

        Args:
            rows: Their indices, or one boolean for each row. A tensor with a 0 or 1 for each row could be either, so
                it is refused.
        """
        given, mask = torch.as_tensor(rows, device="cpu"), self._full_mask()
        is_like_flags = given.dtype != torch.bool and given.numel() == len(mask) and ((given == 0) | (given == 1)).all()
        if is_like_flags and not (isinstance(rows, Sequence) and len(set(rows)) == len(rows)):
            raise ValueError(
                f"reset_rows cannot tell whether {given.tolist()} are flags or row indices. Pass flags as booleans, "
                "as in `done.bool()`, or indices as a list without repeats."
            )
        index = self._row_indices(rows)
        return self._changed(lambda part: part.index_fill(0, index.to(part.device), 0), mask) if len(index) else self

    @classmethod
    def cat(cls, memories: Iterable[Sequence[Tensor] | None]) -> "Memory":
        """Join the rows of several memories of one model. The shorter ones are padded on the left.

        Args:
            memories: The `mems` to join. None stands for one row that has no memory yet.
        """
        listed = [mems if mems is None or isinstance(mems, Memory) else Memory(mems) for mems in memories]
        given = [mems for mems in listed if mems is not None]
        if not given:
            raise ValueError("Memory.cat needs at least one memory. If no row has a memory yet, pass mems=None.")
        firsts = [(len(mems), mems._states[0]) for mems in given]
        kinds = {f"{depth} layers of width {first.shape[2]}, {first.dtype}, {first.device}" for depth, first in firsts}
        if len(kinds) > 1:
            raise ValueError(f"Memory.cat needs memories of one kind, but got: {'; '.join(sorted(kinds))}.")
        longest = max(given, key=lambda mems: len(mems._states[0]))
        empty_row = longest.select_rows([0]).reset_rows([0]) if len(given) < len(listed) else longest
        joined = [(empty_row if mems is None else mems)._padded_to(len(longest._states[0])) for mems in listed]
        if not all(mems._valid_kv_cache() and mems._kv_cache.has_same_weights(longest._kv_cache) for mems in joined):
            joined = [mems._without_kv_cache() for mems in joined]
        parts = [torch.cat(rows) for rows in zip(*(mems._parts() for mems in joined), strict=True)]
        mask = torch.cat([mems._full_mask() for mems in joined])
        return joined[0]._with_parts(parts, None if mask.all() else mask)

    def to(self, *args: Any, **kwargs: Any) -> "Memory":
        """Move or cast like `Tensor.to`. If that changes anything, it drops the KV cache.

        Args:
            *args, **kwargs: Those of `Tensor.to`.
        """
        moved, mask = [states.to(*args, **kwargs) for states in self._states], self.attention_mask
        if all(new is old for new, old in zip(moved, self._states, strict=True)):
            return self
        memory = Memory._private(moved, None if mask is None else mask.to(moved[0].device))
        memory._history = self._history
        return memory

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file.

        Args:
            path: The file. An existing one is replaced only when the new one is complete.
        """
        save_states(self._states, self.attention_mask, path)

    @classmethod
    def load(cls, path: str | PathLike[str], device: str | torch.device = "cpu") -> "Memory":
        """Read what `save` wrote.

        Args:
            path: The file.
            device: Where to put the tensors.
        """
        return cls._private(*load_states(path, device))

    def _handed_out(self) -> list[Tensor]:
        """The states, as copies that the caller may edit."""
        if self._is_private:
            self._states = [with_marks(states, self._mask) for states in self._states]
            self._is_private = False
        return self._states

    def _edit_checks(self) -> list[HostCopy]:
        """For states that were handed out: whether each layer's are still those that the KV cache was made from."""
        if self._kv_cache is None or self._is_private:
            return []
        pairs = zip(self._kv_cache.states(), self._states, strict=True)
        return [HostCopy(is_unedited(original, copy, self._mask)) for original, copy in pairs]

    def _valid_kv_cache(self, edit_checks: list[HostCopy] | None = None) -> Any:
        if not all(check.read() for check in (self._edit_checks() if edit_checks is None else edit_checks)):
            self._kv_cache = None
        return self._kv_cache

    def _without_kv_cache(self) -> "Memory":
        kv_cache = self._valid_kv_cache()
        return self if kv_cache is None else Memory._private(kv_cache.states(), self._mask, None, self._host_mask)

    def _full_mask(self) -> Tensor:
        mask, (length, batch, _) = self.attention_mask, self._states[0].shape
        return self._states[0].new_ones(batch, length, dtype=torch.bool) if mask is None else mask

    def _row_indices(self, rows: Tensor | Sequence[int]) -> Tensor:
        """The indices are checked on the CPU, because a wrong one would crash the CUDA context."""
        batch, index = self._states[0].shape[1], torch.as_tensor(rows, device="cpu")
        try:
            return torch.arange(batch, device="cpu")[index if index.numel() else index.long()].flatten()
        except IndexError as error:
            raise IndexError(f"mems has {batch} rows: pass their indices, or a boolean for each. ({error})") from None

    def _padded_to(self, length: int) -> "Memory":
        missing = length - len(self._states[0])
        if not missing:
            return self
        return self._changed(lambda part: F.pad(part, (0, 0) * (part.dim() - 2) + (missing, 0)), self._full_mask())

    def _changed(self, change: Callable[[Tensor], Tensor], mask: Tensor | None) -> "Memory":
        """Apply `change`, which makes a new tensor from one of the shape [B, M, ...], to the parts and to `mask`."""
        return self._with_parts([change(part) for part in self._parts()], None if mask is None else change(mask))

    def _parts(self) -> list[Tensor]:
        """The states, with any cached keys and values, each as [B, M, ...]."""
        kv_cache = self._valid_kv_cache()
        return kv_cache.parts() if kv_cache else [states.transpose(0, 1) for states in self._states]

    def _with_parts(self, parts: list[Tensor], mask: Tensor | None) -> "Memory":
        if not self._kv_cache:
            return Memory._private([part.transpose(0, 1) for part in parts], mask)
        kv_cache = self._kv_cache.with_parts(parts)
        return Memory._private(kv_cache.states(), mask, kv_cache)


register_container(Memory)
