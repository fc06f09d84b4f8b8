"""Deciding whether a call may take the fast path: only if nobody could tell the difference."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..checks import is_tracing
from ..memory import Memory
from ..memory.recurrence import Recurrence
from ..remote_code import is_shipped
from .cached_recurrence import CachedRecurrence
from .generation_state import Generation
from .layer_kinds import LayerKind, is_bare, kind_of
from .stack import FastPath

_GENERATION: ContextVar[Generation | None] = ContextVar("generation", default=None)
_POOLED: ContextVar[tuple[nn.Module, Tensor] | None] = ContextVar("pooled", default=None)


def choose_fast_path(
    model: Any,
    layers: nn.ModuleList,
    dropout: nn.Module,
    streams: list[Any],
    memory: Memory | None,
    mem_len: int | None,
    needs_plain_layers: bool | None,
) -> FastPath | None:
    """The fast path for this call, or None for the plain one.

    Args:
        dropout: The module that the model applies to the position encodings and to its output.
        streams: The first arguments of a layer: the content stream [B, T, C], and for XLNet the query stream.
        needs_plain_layers: The caller asked for each layer's states or attention weights, or passed a head mask.
    """
    if needs_plain_layers or model.config._attn_implementation == "eager" or is_tracing():
        return None
    if memory is not None and any(states.requires_grad for states in memory._states):
        return None
    generation = current_generation(model)
    if (kind := _kind_in(generation, [*layers, dropout])) == LayerKind.CUSTOM:
        return None
    reader, pooled = _POOLED.get() or (None, None)
    pooled = pooled if reader is model else None
    return FastPath(model, layers, dropout, kind, streams, memory, mem_len != 0, generation, pooled)


def _kind_in(generation: Generation | None, modules: list[nn.Module]) -> LayerKind:
    """Looking at every module takes a tenth of a small model's step. So `generate` repeats it only after a new hook."""
    if generation is not None and generation.bare_at_hook_count == RemovableHandle.next_id:
        return LayerKind.BARE
    kind = kind_of(modules)
    if generation is not None and kind == LayerKind.BARE:
        generation.bare_at_hook_count = RemovableHandle.next_id
    return kind


def with_kv_cache_in_generate(model: Any, recurrence: Recurrence, bi_data: bool = False) -> Any:
    """What the plain path uses as its `Recurrence`. Inside `generate`, any layers may keep a KV cache."""
    generation = None if is_tracing() or model.training or torch.is_grad_enabled() else _GENERATION.get()
    if generation is None or model not in generation.modules:
        return recurrence
    cache = None if recurrence.memory is None else recurrence.memory._valid_kv_cache()
    return CachedRecurrence(model, recurrence, bi_data, cache, None, generation)


@contextmanager
def generating(model: Any, wants_cuda_graph: bool = False) -> Iterator[Generation]:
    generation = Generation(set(model.modules()), wants_cuda_graph)
    token = _GENERATION.set(generation)
    try:
        yield generation
    finally:
        _GENERATION.reset(token)


def current_generation(model: object) -> Generation | None:
    generation = _GENERATION.get()
    return generation if generation is not None and model in generation.modules else None


@contextmanager
def reading_only(model: nn.Module, positions: Tensor | None) -> Iterator[None]:
    """A head's promise to read only the `positions` [B] of this base model's output, one in each row.

    The fast path then skips the padding, and repeats that one state at every position of the output.
    """
    if is_tracing() or positions is None or not (is_shipped(type(model).forward) and is_bare(model)):
        yield
        return
    token = _POOLED.set((model, positions))
    try:
        yield
    finally:
        _POOLED.reset(token)
