"""Planning one call: which work its layers may skip. It skips only what nobody could notice."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from ..attention.masks import Mask
from ..attention.relative import Biases, encode_distances, naive_attention
from ..attention.segment import Segment
from ..checks import HostCopy, is_tracing
from ..layers import Layer, stand_in
from ..memory.mems import Contents
from ..memory.own_rule import RuleRecurrence
from ..memory.recurrence import LayerMemory, Recurrence
from ..pretrained import RecurrentBaseModel
from .blocked_attention import blocked_attention
from .cpu_ops import is_large
from .decoder import Decoder
from .extensions import Extensions
from .fast_modules import with_faster_layers
from .layer_kinds import LayerKind, Snapshot
from .memories import BareLayers, CachedMemory, CachedRecurrence, CacheLookup, SeparateMemory

MIN_LEN_FOR_SHARED_POSITIONS = 128
"""For a shorter input, the position keys are projected in about the time that a fingerprint takes."""
GPU_MIN_SAVED_FLOPS, FLOAT32_SLOWDOWN = 1e11, 8
"""What a fast GPU multiplies in 16 bits during the dozen kernel launches that unpadding adds to a layer."""
_BARE_LAYERS: WeakKeyDictionary[nn.Module, BareLayers] = WeakKeyDictionary()
"""They are kept outside the models, so that no copy or pickle of a model has them."""


@dataclass
class Generation:
    """What one `generate` remembers. Its weights do not change, so its KV cache needs no check from step to step."""

    model: nn.Module
    """The base model. A subclass may pass its arguments on to some other one."""
    wants_cuda_graph: bool = False
    hook_count: int = -1
    """How many hooks PyTorch had registered, on any module, when the layers were last found to be bare."""
    decoder: Decoder | None = None
    identity: object = field(default_factory=object)
    """Marks the KV caches that this generation made, without keeping its model alive."""


@dataclass
class Hints:
    """What a head or `generate` knows about one call, and tells the base model so that it can save work."""

    transfer: list[HostCopy] = field(default_factory=list)
    """The tensors that go to the host together."""
    read_positions: Tensor | None = None
    """[B] the only position of each row that the head reads. The output then repeats that state at all positions."""
    generation: Generation | None = None
    is_generated: bool = False
    """`generate` chose the tokens and the targets itself, so they need no check, and the host need not wait."""


class Plan:
    """Is made before the call's first read of a tensor, so that its own `HostCopy`s are part of that transfer.

    Args:
        dropout: The module that the model applies to the position encodings.
        streams: The embedded segment [B, T, C], and any query stream of XLNet.
        mem_len: How many tokens each row keeps. None keeps all.
        shows_layers: The caller asked for each layer's states or attention weights, or passed a head mask.
        shared_biases: Set if all layers have the same u and v.
    """

    def __init__(
        self,
        model: RecurrentBaseModel,
        layers: nn.ModuleList,
        dropout: nn.Module,
        streams: Sequence[Tensor],
        past: Contents,
        mem_len: int | None,
        hints: Hints,
        shows_layers: bool,
        shared_biases: Biases | None = None,
    ) -> None:
        self.model, self.layers, self.dropout = model, cast(list[Layer], list(layers)), dropout
        self.streams, self.hidden, self.past, self.mem_len = streams, streams[0], past, mem_len
        self.generation = run = hints.generation if hints.generation and hints.generation.model is model else None
        has_rule = type(model).update_memory is not RecurrentBaseModel.update_memory or "update_memory" in vars(model)
        self.rule = model.update_memory if has_rule else None
        if self.rule is None and not past.is_even:
            raise ValueError(f"The layers of mems differ in length: {[len(states) for states in past.states]}.")
        self.trains_memory = any(states.requires_grad for states in past.states)
        self.bare = None
        if shows_layers or self.trains_memory or model.config._attn_implementation == "eager" or is_tracing():
            self.kind = LayerKind.CUSTOM
        else:
            self.kind, self.bare = LayerKind.BARE, _BARE_LAYERS.get(model)
            roots = [layers, dropout, *(shared_biases or ())]
            is_known = run is not None and run.hook_count == RemovableHandle.next_id
            if self.bare is None or not (is_known or self.bare.snapshot.is_current(roots)):
                self._look_at_layers(Snapshot(roots), shared_biases)
            if run is not None and self.bare is not None:
                run.hook_count = RemovableHandle.next_id
        read_positions = hints.read_positions if self.kind != LayerKind.CUSTOM and len(streams) == 1 else None
        self.pooled = None if read_positions is None else HostCopy(read_positions, hints.transfer)

        # Only bare layers have a fingerprint. Inside `generate`, any layers may keep a KV cache. A model's own
        # rule may change the states that it remembers, and so their keys.
        is_inference = not (is_tracing() or torch.is_grad_enabled() or model.training or dropout.training)
        may_cache = is_inference and self.rule is None and (self.bare is not None or run is not None)
        # A classifier's first input mostly stands alone, and so does a bidirectional one that predicts nothing.
        is_continued = len(streams) > 1 or (model.config.attn_type != "bi" and self.pooled is None)
        self.uses_kv_cache = may_cache and (bool(past.states) or (mem_len != 0 and is_continued))
        self.lookup = None
        if self.uses_kv_cache or (
            may_cache and self.hidden.is_cpu and self.hidden.shape[1] >= MIN_LEN_FOR_SHARED_POSITIONS
        ):
            self.lookup = CacheLookup(self.bare, self.hidden, past, run and run.identity, hints.transfer)

    def _look_at_layers(self, snapshot: Snapshot, shared_biases: Biases | None) -> None:
        self.kind, self.bare = snapshot.kind, None
        _BARE_LAYERS.pop(self.model, None)
        if self.kind == LayerKind.BARE and not (self.model.training or torch.is_grad_enabled()):
            decoder = (Extensions.decoder or Decoder)([one.parts() for one in self.layers], shared_biases)
            self.bare = _BARE_LAYERS[self.model] = BareLayers(snapshot, decoder)

    def prepare(
        self, segment: Segment, detach_mems: bool, shows_weights: bool, reuse_len: int = 0, bi_data: bool = False
    ) -> tuple[Segment, Recurrence]:
        """Complete the segment, and choose the recurrence, with or without a KV cache."""
        mask, encodings = segment.mask, None
        recurrence_class = CachedRecurrence if self.uses_kv_cache else Recurrence
        if self.rule is None:
            recurrence = recurrence_class(mask, self.mem_len, reuse_len, detach_mems)
        else:
            recurrence = RuleRecurrence(self.rule, self.mem_len, max(reuse_len, 0), detach_mems)
        self.cache = None if self.lookup is None else self.lookup.valid_cache(mask, bi_data)
        if self.cache is None:
            encodings = self.dropout(encode_distances(mask.distance_range, self.hidden, mask.clamp_len, bi_data))
        elif isinstance(recurrence, CachedRecurrence):
            recurrence.next_cache = self.cache._replace(layers=[])
        name = "eager" if shows_weights else self.model.config._attn_implementation
        kernel = {"eager": naive_attention, "triton": Extensions.triton_attention}.get(name, fastest_attention)
        indices = None if self.pooled is None else self._token_indices(mask, self.pooled)
        return replace(segment, kernel=kernel, encodings=encodings, token_indices=indices), recurrence

    def decode(self, segment: Segment, recurrence: Recurrence) -> Tensor | None:
        """The last stream's output [B, 1, C] if this call reads one token from a KV cache, and else None."""
        mask, run, cache = segment.mask, self.generation, self.cache
        if not (cache and cache.layers and self.bare and isinstance(recurrence, CachedRecurrence)):
            return None
        is_simple = mask.segment_ids is None and mask.zero_windows is None and not cache.position_keys.encoding.bi_data
        if not (is_simple and mask.segment_len == self.streams[-1].shape[1] == 1 and Extensions.decoder):
            return None
        decoder = self.bare.decoder
        if run is not None:
            decoder = run.decoder = run.decoder or decoder.for_many_steps(run.wants_cuda_graph)
        output, caches = decoder.step(self.streams, segment, cache)
        recurrence.keep_caches(caches)
        return output

    def steps(self, segment: Segment) -> list[tuple[Layer, LayerMemory, Segment]]:
        """Each layer, or a stand-in that computes the same faster, with its kind of memory and its segment."""
        layers, segments, hidden, cache = self.layers, [segment] * len(self.layers), self.hidden, self.cache
        if not self.past.is_even:
            segments = [segment.with_less_memory(self.past.length - len(states)) for states in self.past.states]
        memories: list[LayerMemory] = []
        for depth in range(len(layers)):
            states = self.past.states[depth].transpose(0, 1) if self.past.states else hidden.detach()[:, :0]
            states = states if segment.mask.zero_windows is None else F.pad(states, (0, 0, 1, 0))
            if self.kind == LayerKind.CUSTOM and cache is None:
                memories.append(LayerMemory(states))
            else:
                memories.append((CachedMemory if self.uses_kv_cache else SeparateMemory)(states, depth, cache))
        if self.kind != LayerKind.CUSTOM:
            if not hidden.is_cpu or self.model.training or is_large(hidden, self.model.config.d_inner):
                layers = with_faster_layers(layers, hidden, segment)
            if segment.query_mask is not None:  # Nobody reads the last layer's content stream.
                segments[-1] = replace(segments[-1], read_positions=hidden.new_zeros(len(hidden), 0, dtype=torch.long))
            # On a GPU, a special last layer also costs launches. It pays where unpadding does.
            elif self.pooled is not None and (hidden.is_cpu or segment.token_indices is not None):
                read, last = self.pooled.tensor[:, None].to(hidden.device), segments[-1]
                segments[-1] = replace(last, read_positions=read, mask=last.mask.for_queries_at(read, True))
        elif (
            self.trains_memory and not is_tracing() and any(getattr(one, "gradient_checkpointing", 0) for one in layers)
        ):
            # Reentrant checkpointing tracks only the tensors that are direct arguments, and the memory's is not.
            tracking = partial(checkpoint, use_reentrant=False)
            layers = [stand_in(layer, _gradient_checkpointing_func=tracking) for layer in layers]
        return list(zip(layers, memories, segments, strict=True))

    def _token_indices(self, mask: Mask, pooled: HostCopy) -> Tensor | None:
        """[N] the tokens, and the `pooled` positions, which may be padding. None if unpadding saves too little."""
        hidden, device, positions = self.hidden, self.hidden.device.type, pooled.read()
        # Variational dropout draws one mask for each row, so it needs the rows as they are.
        if mask.host_key_mask is None or positions is None or getattr(self.model.config, "variational_dropout", False):
            return None
        is_needed = mask.host_key_mask[:, mask.memory_len :].copy()
        is_needed[np.arange(len(positions)), positions] = True
        indices = torch.from_numpy(np.flatnonzero(is_needed))
        is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        slowdown = 1 if is_autocast or hidden.element_size() == 2 else FLOAT32_SLOWDOWN
        saved_flops = (is_needed.size - len(indices)) * 24 * hidden.shape[2] ** 2 * slowdown
        is_worth_it = saved_flops > (0 if hidden.is_cpu else GPU_MIN_SAVED_FLOPS)
        return indices.to(hidden.device, non_blocking=hidden.is_cuda) if is_worth_it else None


def fastest_attention(
    queries: Tensor, keys: Tensor, values: Tensor, position_keys: Tensor, biases: Biases, mask: Mask, dropout: float
) -> tuple[Tensor, None]:
    """No hook can see inside a kernel, so custom layers get this one too."""
    arguments = queries, keys, values, position_keys, biases, mask, dropout
    for kernel in Extensions.attention_kernels:
        if (result := kernel(*arguments)) is not None:
            return result, None
    return blocked_attention(*arguments)
