"""Segment-level recurrence (Dai et al., section 3.2): what one call hands to the next."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .stamp import WeightStamp
from .track import Track


@dataclass(frozen=True)
class LayerMemory:
    """One layer's past inputs [M, B, C] and, in inference, the keys and values [B, H, M, D] made from them."""

    states: Track
    keys: Track | None = None
    values: Track | None = None

    def narrowed(self, start: int, stop: int) -> "LayerMemory":
        return LayerMemory(*(t and t.narrowed(start, stop) for t in (self.states, self.keys, self.values)))  # type: ignore[arg-type]

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> "LayerMemory":
        """Apply `change` to each tensor, seen as [B, M, ...]."""
        states = change(self.states.data.transpose(0, 1)).transpose(0, 1)
        if self.keys is None or self.values is None or not self.states.is_untouched:
            return LayerMemory(Track(states.contiguous(), 0))
        keys, values = (change(track.data.transpose(1, 2)).transpose(1, 2) for track in (self.keys, self.values))
        return LayerMemory(Track.holding(states, 0), Track(keys, 2), Track(values, 2))


class Memory(Sequence[Tensor]):
    """The `mems` of both models: one detached [length, batch, d_model] tensor for each layer.

    It also knows which positions were padding (`attention_mask` [batch, length], None if none were), and caches keys
    and values in inference. It is a value, so it can be passed any number of times. It is not a `list`, because
    accelerate rebuilds each list that it finds in an output, which would lose the mask.
    """

    def __init__(self, states: Iterable[Tensor], attention_mask: Tensor | None = None) -> None:
        self._layers = tuple(LayerMemory(Track(state.detach(), 0)) for state in states)
        self._stamp: WeightStamp | None = None
        self.attention_mask = None if attention_mask is None else attention_mask.bool()

    @classmethod
    def _of(cls, layers: Iterable[LayerMemory], mask: Tensor | None, stamp: WeightStamp | None) -> "Memory":
        memory = cls((), mask)
        memory._layers, memory._stamp = tuple(layers), stamp
        return memory

    def __len__(self) -> int:
        return len(self._layers)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        return [layer.states.data for layer in self._layers][index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self[:])

    def __repr__(self) -> str:
        return f"Memory({len(self)} layers of {list(self[0].shape) if self._layers else []})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ([state.clone() for state in self], self.attention_mask)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Let `torch.stack(mems)` and its like work as they do on a list."""
        return function(*(list(arg) if isinstance(arg, Memory) else arg for arg in args), **(kwargs or {}))

    def select_rows(self, rows: Tensor | Sequence[int]) -> "Memory":
        """The memory of the given rows, by index or boolean mask. A row may be repeated."""
        index = torch.as_tensor(rows)
        return self._rearranged(lambda tensor: tensor[index.to(tensor.device)])

    def reset_rows(self, rows: Tensor | Sequence[int]) -> "Memory":
        """This memory with the given rows emptied, by index or boolean mask, for streams that start again."""
        mask = self._mask().clone()
        if len(rows):
            mask[torch.as_tensor(rows, device=mask.device)] = False
        return Memory._of(self._layers, mask, self._stamp)

    def to(self, *args: Any, **kwargs: Any) -> "Memory":
        """Move or cast like `Tensor.to`."""
        states = [state.to(*args, **kwargs) for state in self]
        if all(new is old for new, old in zip(states, self, strict=True)):
            return self
        return Memory(states, None if self.attention_mask is None else self.attention_mask.to(states[0].device))

    def _mask(self) -> Tensor:
        if self.attention_mask is not None:
            return self.attention_mask
        return self[0].new_ones(self[0].shape[1], self[0].shape[0], dtype=torch.bool)

    def _rearranged(self, change: Callable[[Tensor], Tensor]) -> "Memory":
        mask = None if self.attention_mask is None else change(self.attention_mask)
        return Memory._of((layer.rearranged(change) for layer in self._layers), mask, self._stamp)

    def _layers_valid_for(self, stamp: WeightStamp | None) -> list[LayerMemory]:
        """The layers, less any keys and values that other weights, or states since edited, have made stale."""
        fresh = stamp is not None and stamp.matches(self._stamp)
        return [
            layer if fresh and layer.states.is_untouched else replace(layer, keys=None, values=None)
            for layer in self._layers
        ]


def _flatten(memory: Memory) -> tuple[list[Tensor], bool]:
    masks = [] if memory.attention_mask is None else [memory.attention_mask]
    return [*memory, *masks], bool(masks)


def _unflatten(leaves: Iterable[Any], has_mask: bool) -> Memory:
    states = list(leaves)
    mask = states.pop() if has_mask else None
    # Tracers rebuild the tree with placeholders for leaves, so nothing here may treat them as tensors.
    memory = Memory._of((LayerMemory(Track(state, 0)) for state in states), None, None)
    memory.attention_mask = mask
    return memory


def _flatten_with_keys(memory: Memory) -> tuple[list[tuple[Any, Tensor]], bool]:
    leaves, has_mask = _flatten(memory)
    keys: list[Any] = [pytree.SequenceKey(index) for index in range(len(memory))]
    return list(zip([*keys, pytree.GetAttrKey("attention_mask")], leaves, strict=False)), has_mask


# With this, torch.export makes the memory's tensors inputs and outputs of the graph.
pytree.register_pytree_node(
    Memory, _flatten, _unflatten, serialized_type_name=f"{__name__}.Memory", flatten_with_keys_fn=_flatten_with_keys
)
