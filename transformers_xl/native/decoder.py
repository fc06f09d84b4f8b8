"""The decoder's step as one call of a C++ kernel, which reads the model's weights in place."""

import ctypes
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..modeling.attention.relative import Biases
from ..modeling.fast.decoder import Decoder
from ..modeling.layers import LayerParts
from ..modeling.memory.kv_cache import KVCache, LayerCache
from . import library
from .elementwise import activation_number
from .library import DTYPES, address, can_read
from .linear import Weights
from .sharing import no_sharing

MAX_ROWS = 64
"""With more rows and streams than this, the matmuls are compute-bound, and PyTorch's are faster."""
CACHE_DTYPES = torch.float32, torch.bfloat16
_ADDRESS, _BUILDING = torch.UntypedStorage.data_ptr, threading.Lock()


class _NotCoveredError(Exception):
    """The layers have a part that the kernel lacks."""


class _Table(NamedTuple):
    """Several threads may share a decoder, so each step holds on to the table that it uses."""

    weights: Any
    storages: list[torch.UntypedStorage]
    """Keeps alive what they point to, even if a parameter gets new data meanwhile."""
    addresses: list[int]


class NativeDecoder(Decoder):
    """Falls back to the PyTorch step for anything that the kernel does not cover."""

    is_covered = True
    table: _Table | None = None

    def fingerprint(self, probe: Tensor) -> Tensor | None:
        with no_sharing:
            if torch.is_autocast_enabled("cpu") or not (table := self._table_for(probe)):
                return None
            depth, width, all_heads = len(self.layers), self.model_width, self.heads * self.head_width
            output = probe.new_empty(depth * 3 * all_heads)
            given = ctypes.addressof(table.weights), address(probe, torch.float32, 1, 1, width), output.data_ptr()
            library.call("fingerprint", library.FingerprintArguments(*given, depth, width, all_heads))
            return output

    def compute(self, streams: Tensor, columns: Tensor, cache: KVCache) -> tuple[Tensor, list[LayerCache]]:
        keys = [cache.position_keys.of(depth, layer.attention, streams) for depth, layer in enumerate(self.layers)]
        has_known_caches = all(own.buffer.parts[1].dtype in CACHE_DTYPES for own in cache.layers)
        with no_sharing:
            if has_known_caches and (table := self._table_for(streams)):
                caches = [own.extended(1) for own in cache.layers]
                return self._call_kernel(table, streams, columns, caches, keys), caches
        return super().compute(streams, columns, cache)

    def _table_for(self, streams: Tensor) -> _Table | None:
        """The weights' addresses, taken again if a storage has moved. None if the kernel does not cover this call."""
        is_few = streams.shape[0] * streams.shape[1] <= MAX_ROWS
        if self.graph or not (self.is_covered and is_few and streams.dtype == torch.float32 and can_read(streams)):
            return None
        with _BUILDING:
            if self.table is None or self.table.addresses != list(map(_ADDRESS, self.table.storages)):
                self.storages: list[torch.UntypedStorage] = []
                self.heads, self.head_width = self.biases[0].content.shape
                try:
                    layers = list(map(self._layer_weights, self.layers, self.biases))
                except _NotCoveredError:
                    self.is_covered = False
                    return None
                weights = (library.LayerWeights * len(layers))(*layers)
                self.table = _Table(weights, self.storages, list(map(_ADDRESS, self.storages)))
            return self.table if streams.shape[2] == self.model_width else None

    def _call_kernel(
        self, table: _Table, streams: Tensor, columns: Tensor, caches: list[LayerCache], position_keys: list[Tensor]
    ) -> Tensor:
        batch, stream_count, width = streams.shape
        slots, distances = columns.shape[2], position_keys[0].shape[2]
        buffers = (library.LayerBuffers * len(caches))()
        for depth, ((buffer, start, stop), by_distance) in enumerate(zip(caches, position_keys, strict=True)):
            if not (0 <= start == stop - slots and stop <= buffer.capacity):
                raise ValueError(f"The KV cache of layer {depth} does not fit a memory of {slots - 1} positions.")
            by_slot, dtype = (batch, self.heads, buffer.capacity, self.head_width), buffer.parts[1].dtype
            buffers[depth] = (
                address(buffer.parts[0], torch.float32, batch, buffer.capacity, width),
                address(buffer.parts[1], dtype, *by_slot),
                address(buffer.parts[2], dtype, *by_slot),
                address(by_distance, dtype, 1, self.heads, distances, self.head_width),
                DTYPES[dtype],
                buffer.capacity,
                start,
            )
        hidden, columns = streams.contiguous(), columns.int()
        tables = ctypes.addressof(table.weights), ctypes.addressof(buffers)
        inputs = hidden.data_ptr(), address(columns, torch.int32, batch, stream_count, slots)
        sizes = len(caches), batch, stream_count, width, self.heads, self.head_width, self.inner_width, slots, distances
        library.call("decode", library.DecodeArguments(*tables, *inputs, *sizes))
        return hidden[:, -1:]

    def _layer_weights(self, layer: LayerParts, biases: Biases) -> Any:
        if not layer.dense or (function := activation_number(layer.dense[1])) is None:
            raise _NotCoveredError
        all_heads = self.heads * self.head_width
        if "qkv" in layer.projections:
            fused = _weights_of(layer.projections["qkv"])
            matrices = [fused.rows(start, start + all_heads) for start in range(0, 3 * all_heads, all_heads)]
        else:
            matrices = [_weights_of(layer.projections[name]) for name in "qkv"]
        matrices += map(_weights_of, (layer.projections["o"], layer.dense[0], layer.dense[2], layer.projections["r"]))
        if layer is self.layers[0]:
            self.inner_width, self.model_width = matrices[4].weight.shape
        width, inner = self.model_width, self.inner_width
        shapes = [(width, all_heads)] * 3 + [(all_heads, width), (width, inner), (inner, width), (width, all_heads)]
        return library.LayerWeights(
            *(self._matrix(weights, *shape) for weights, shape in zip(matrices, shapes, strict=True)),
            self._norm(layer.attention.layer_norm),
            self._norm(layer.feed_forward.layer_norm),
            self._floats(biases.content, self.heads, self.head_width),
            self._floats(biases.position, self.heads, self.head_width),
            function,
            layer.pre_norm,
        )

    def _matrix(self, weights: Weights, inputs: int, outputs: int) -> Any:
        if not (weights.weight.shape == (outputs, inputs) and weights.weight.is_cpu and weights.is_covered()):
            raise _NotCoveredError
        # A 16-bit copy of the weights halves the reading in each step, but pays only over many steps.
        if self.is_reused and torch.is_autocast_enabled("cpu") and weights.weight.dtype == torch.float32:
            weights = weights._replace(weight=weights.weight.bfloat16())
        self.storages += [part.untyped_storage() for part in weights if part is not None]
        return weights.as_matrix(inputs, outputs)

    def _norm(self, norm: object) -> Any:
        if type(norm) is not nn.LayerNorm:
            raise _NotCoveredError
        return library.Norm(
            self._floats(norm.weight, self.model_width), self._floats(norm.bias, self.model_width), norm.eps
        )

    def _floats(self, tensor: Tensor | None, *shape: int) -> int | None:
        if tensor is None or not (can_read(tensor) and tensor.is_contiguous()):
            raise _NotCoveredError
        if (tensor.dtype, tensor.shape) != (torch.float32, shape):
            raise _NotCoveredError
        self.storages.append(tensor.untyped_storage())
        return address(tensor, torch.float32, *shape)


def _weights_of(layer: nn.Module | Tensor) -> Weights:
    if isinstance(layer, Tensor):
        return Weights(layer)
    # An int8 layer hands over its own weights. A subclass of it may compute anything.
    if (kernel_weights := vars(type(layer)).get("kernel_weights")) and not layer.training:
        weights: Weights = kernel_weights(layer)
        return weights
    if type(layer) is not nn.Linear:
        raise _NotCoveredError
    return Weights(layer.weight, layer.bias)
