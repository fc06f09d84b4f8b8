"""`mems`: what one call hands to the next, and what users can do with it in between."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from ..checks import HostCopy, check_shape, is_tracing
from ..padding import mask_from_marks, with_marks
from .kv_cache import KVCache, is_same
from .storage import load_states, save_states

History = tuple[Tensor, Tensor]
"""After `generate`: its sequences [B, L], and how many columns [B] of each have been read."""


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

    _history: History | None = None
    _kv_cache: KVCache | None = None
    _host_mask: NDArray[np.bool_] | None = None
    """The mask's values, so that `generate` need not read them in every step."""
    _is_private = False
    """Private states were never handed out. They may share storage with other `mems`, and nobody can edit them."""
    _is_gathered = False
    """DataParallel joins its replicas' states along the length. Each replica would then read the others' rows."""

    def __init__(self, states: Iterable[Tensor], attention_mask: Tensor | None = None) -> None:
        self._states = list(states)
        self._mask = None if attention_mask is None else attention_mask.bool()
        self._knows_mask = attention_mask is not None
        self._is_gathered = isinstance(states, map) and sys._getframe(1).f_code.co_name == "gather_map"

    @property
    def attention_mask(self) -> Tensor | None:
        """[batch, length], false at padding, or None if there is none. A shorter layer has the last columns."""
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
        return with_rows(self, self._row_indices(rows))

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
        empty_row = given[0].select_rows([0]).reset_rows([0]) if len(given) < len(listed) else given[0]
        joined = [empty_row if mems is None else mems for mems in listed]
        prints = [cache.fingerprint if (cache := mems._valid_kv_cache()) else None for mems in joined]
        if prints[0] is None or not all(is_same(prints[0], other) for other in prints):
            joined = [memory_of(mems._states, mems.attention_mask) for mems in joined]
        by_memory = [[*mems._parts(), mems._full_mask()] for mems in joined]
        *parts, mask = (torch.cat(_padded_alike(rows)) for rows in zip(*by_memory, strict=True))
        for *own_parts, own_mask in by_memory:  # A shorter layer has the end of the one mask.
            longest = int(own_mask.sum(dim=1).max())
            if any(own.shape[1] < min(part.shape[1], longest) for own, part in zip(own_parts, parts, strict=True)):
                raise ValueError("Memory.cat cannot join memories whose layers differ in length in different ways.")
        return joined[0]._with_parts(parts, None if mask.all() else mask)

    def to(self, *args: Any, **kwargs: Any) -> "Memory":
        """Move or cast like `Tensor.to`. If that changes anything, it drops the KV cache.

        Args:
            *args, **kwargs: Those of `Tensor.to`.
        """
        moved, mask = [states.to(*args, **kwargs) for states in self._states], self.attention_mask
        if all(new is old for new, old in zip(moved, self._states, strict=True)):
            return self
        return memory_of(moved, None if mask is None else mask.to(moved[0].device), history=self._history)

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
        return memory_of(*load_states(path, device))

    def _handed_out(self) -> list[Tensor]:
        """The states, as copies that the caller may edit."""
        if self._is_private:
            self._states = [with_marks(states, self._mask) for states in self._states]
            self._is_private = False
        return self._states

    def _valid_kv_cache(self) -> KVCache | None:
        if self._kv_cache is not None and not self._is_private and not contents_of(self).is_unedited():
            self._kv_cache = None
        return self._kv_cache

    def _full_mask(self) -> Tensor:
        mask, (length, batch, _) = self.attention_mask, max(states.shape for states in self._states)
        return self._states[0].new_ones(batch, length, dtype=torch.bool) if mask is None else mask

    def _row_indices(self, rows: Tensor | Sequence[int]) -> Tensor:
        """The indices are checked on the CPU, because a wrong one would crash the CUDA context."""
        batch, index = self._states[0].shape[1], torch.as_tensor(rows, device="cpu")
        try:
            return torch.arange(batch, device="cpu")[index if index.numel() else index.long()].flatten()
        except IndexError as error:
            raise IndexError(f"mems has {batch} rows: pass their indices, or a boolean for each. ({error})") from None

    def _changed(self, change: Callable[[Tensor], Tensor], mask: Tensor | None) -> "Memory":
        """Apply `change`, which makes a new tensor from one of the shape [B, M, ...], to the parts and to `mask`."""
        return self._with_parts([change(part) for part in self._parts()], None if mask is None else change(mask))

    def _parts(self) -> list[Tensor]:
        """The states, with any cached keys and values, each as [B, M, ...]."""
        kv_cache = self._valid_kv_cache()
        return kv_cache.parts() if kv_cache else [states.transpose(0, 1) for states in self._states]

    def _with_parts(self, parts: list[Tensor], mask: Tensor | None) -> "Memory":
        if self._kv_cache is None:
            return memory_of([part.transpose(0, 1) for part in parts], mask)
        kv_cache = self._kv_cache.with_parts(parts)
        return memory_of(kv_cache.states(), mask, kv_cache=kv_cache)


def _padded_alike(parts: Sequence[Tensor]) -> list[Tensor]:
    """Pad tensors [B, M, ...] on the left, to the longest."""
    length = max(part.shape[1] for part in parts)
    return [F.pad(part, (0, 0) * (part.dim() - 2) + (length - part.shape[1], 0)) for part in parts]


class Contents(NamedTuple):
    """How the rest of the package reads a `Memory`, without the copies that users get. Nothing here may be edited."""

    states: list[Tensor]
    """[M, B, C] for each layer. The list is empty if there is no memory."""
    length: int = 0
    mask: Tensor | None = None
    host_mask: NDArray[np.bool_] | None = None
    kv_cache: KVCache | None = None
    history: History | None = None
    is_private: bool = True
    is_from_list: bool = False
    is_even: bool = True
    """Whether all layers have the same length. If not, `length` and `mask` are those of the longest."""

    def is_unedited(self) -> Tensor:
        """One boolean: whether states that were handed out still have the tokens that the KV cache was made from."""
        assert self.kv_cache is not None
        flags = []
        for original, copy in zip(self.kv_cache.states(), self.states, strict=True):
            kinds = [(states.shape, states.dtype, states.device, states.requires_grad) for states in (original, copy)]
            if kinds[0] != kinds[1]:
                return original.new_zeros((), dtype=torch.bool)
            is_equal = (copy == original).all(dim=-1).to(self.states[0].device)
            flags.append(is_equal if self.mask is None else is_equal | ~self.mask.to(is_equal.device).t())
        return torch.stack(flags).all()


def memory_of(
    states: Iterable[Tensor],
    mask: Tensor | None,
    host_mask: NDArray[np.bool_] | None = None,
    kv_cache: KVCache | None = None,
    history: History | None = None,
) -> Memory:
    """How the rest of the package makes a `Memory`, from states that nobody will edit."""
    memory = Memory.__new__(Memory)
    memory._states, memory._mask, memory._host_mask = list(states), mask, host_mask
    memory._kv_cache, memory._history, memory._knows_mask, memory._is_private = kv_cache, history, True, True
    return memory


def contents_of(mems: Sequence[Tensor] | None, hidden: Tensor | None = None, depth: int = 0) -> Contents:
    """None and a list of None mean that there is no memory. It is checked against any embedded input [B, T, C]."""
    memory = mems if isinstance(mems, Memory) else Memory(() if mems is None else mems)
    if memory._is_gathered:
        raise ValueError("DataParallel has mixed up the rows of these mems. Use one GPU, or DistributedDataParallel.")
    layers = memory._states
    if not layers or (layers[0] is None and all(states is None for states in layers)):
        return Contents([])
    if hidden is not None and len(layers) != depth:
        raise ValueError(f"mems has {len(layers)} layers, but the model has {depth}.")
    is_even = True
    for states in layers:
        if not isinstance(states, Tensor) or states.dim() != 3:
            found = list(states.shape) if isinstance(states, Tensor) else type(states).__name__
            raise ValueError(f"Each entry of mems must be a tensor [length, batch, d_model], but one is {found}.")
        length, batch, width = states.shape
        if hidden is not None and batch != hidden.shape[0]:
            raise ValueError(
                f"mems has batch size {batch}, but the input has batch size {hidden.shape[0]}. "
                "Use mems.select_rows(...) to keep some rows, or mems=None to start again."
            )
        if hidden is not None and width != hidden.shape[2]:
            raise ValueError(f"mems has width {width}, but the model has width {hidden.shape[2]}.")
        if length != layers[0].shape[0]:
            is_even = False
    length = length if is_even else max(map(len, layers))
    mask = memory._mask if memory._knows_mask else mask_from_marks(layers)
    if mask is not None:
        check_shape("The attention_mask of mems", mask, batch, length)
    saved = None if is_tracing() else memory._host_mask, memory._kv_cache, memory._history
    return Contents(layers, length, mask, *saved, memory._is_private, not memory._knows_mask, is_even)


def with_rows(memory: Memory, index: Tensor) -> Memory:
    """`select_rows` for indices that need no check, and may stay on their GPU."""

    def select(part: Tensor) -> Tensor:
        return part.index_select(0, index.to(part.device))

    selected = memory._changed(select, memory.attention_mask)
    selected._history = None if memory._history is None else (select(memory._history[0]), select(memory._history[1]))
    return selected


def _flatten(memory: Memory) -> tuple[list[Tensor], bool]:
    mask = memory.attention_mask
    return ([*memory], False) if mask is None else ([*memory, mask], True)


def _flatten_with_keys(memory: Memory) -> tuple[list[tuple[Any, Tensor]], bool]:
    leaves, has_mask = _flatten(memory)
    keys = [*map(pytree.SequenceKey, range(len(memory))), pytree.GetAttrKey("attention_mask")]
    return list(zip(keys, leaves, strict=False)), has_mask


def _unflatten(leaves: Iterable[Tensor], has_mask: bool) -> Memory:
    # Tracers rebuild the tree with placeholders for leaves, so nothing here may treat them as tensors.
    memory = Memory(leaves)
    memory._mask, memory._knows_mask = memory._states.pop() if has_mask else None, True
    return memory


# Let `torch.load` open a saved `Memory`, and `torch.export` make its tensors inputs and outputs of a graph.
Memory.__module__ = __name__.removesuffix(".mems")  # Stored files name the class by its package.
torch.serialization.add_safe_globals([Memory])
pytree.register_pytree_node(
    Memory,
    _flatten,
    _unflatten,
    serialized_type_name=f"{Memory.__module__}.Memory",
    flatten_with_keys_fn=_flatten_with_keys,
)
