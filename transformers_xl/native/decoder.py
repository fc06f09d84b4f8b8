"""The decoder's step as one call of a C++ kernel, which reads the model's weights in place."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..inference.int8_linear import Int8Linear
from ..modeling.attention.masks import Mask
from ..modeling.attention.relative import Biases
from ..modeling.fast.decoder import Decoder, DecoderLayer, slot_columns
from ..modeling.fast.kv_cache import LayerCache
from . import library
from .elementwise import activation_number
from .library import DTYPES, address, can_read
from .linear import Weights

MAX_ROWS = 64
"""With more rows and streams than this, the matmuls are compute-bound, and PyTorch's are faster."""
MIN_WIDTH_FOR_HALF_CACHE = 512
"""A narrower model's KV cache mostly fits the CPU's own cache."""


class _NotCoveredError(Exception):
    """The layers have a part that the kernel lacks."""


class NativeDecoder(Decoder):
    """Falls back to the PyTorch step for anything that the kernel does not cover."""

    def __init__(self, layers: Sequence[nn.Module], shared_biases: Biases | None, generation: Any) -> None:
        super().__init__(layers, shared_biases, generation)
        self.tensors: list[Any] = []
        """Keeps alive what `weights` points to, even if a parameter gets new data meanwhile."""
        # A 16-bit copy of the weights halves the reading in each step, but pays only over many steps.
        self.copies_to_bfloat16 = generation is not None and torch.is_autocast_enabled("cpu")
        self.weights: Any = None
        if self.graph is None and can_read(self.layers[0].biases.content):
            try:
                self.heads, self.head_width = self.layers[0].biases.content.shape
                self.weights = (library.LayerWeights * len(layers))(*map(self._layer_weights, self.layers))
            except _NotCoveredError:
                self.tensors.clear()

    def compute(
        self,
        streams: Tensor,
        masks: Sequence[Mask],
        caches: list[LayerCache],
        position_keys: list[Tensor],
        largest: int,
    ) -> tuple[Tensor, list[LayerCache]]:
        (batch, stream_count, width), cache_dtype = streams.shape, caches[0].buffer.parts[1].dtype
        is_covered = streams.dtype == torch.float32 and cache_dtype in DTYPES and batch * stream_count <= MAX_ROWS
        if self.weights is None or not (is_covered and width == self.model_width and can_read(streams)):
            return super().compute(streams, masks, caches, position_keys, largest)
        caches, slots, distances = [cache.extended(1) for cache in caches], masks[0].key_len, largest + 2
        buffers = (library.LayerBuffers * len(caches))()
        for depth, ((buffer, start, stop), by_distance) in enumerate(zip(caches, position_keys, strict=True)):
            if not (0 <= start == stop - slots and stop <= buffer.capacity):
                raise ValueError(f"The KV cache of layer {depth} does not fit a memory of {slots - 1} positions.")
            by_slot = batch, self.heads, buffer.capacity, self.head_width
            buffers[depth] = (
                address(buffer.parts[0], torch.float32, batch, buffer.capacity, width),
                address(buffer.parts[1], cache_dtype, *by_slot),
                address(buffer.parts[2], cache_dtype, *by_slot),
                address(by_distance, cache_dtype, 1, self.heads, distances, self.head_width),
                buffer.capacity,
                start,
            )
        hidden, columns = (
            streams.clone(memory_format=torch.contiguous_format),
            slot_columns(streams, masks, largest).int(),
        )
        tables = ctypes.addressof(self.weights), ctypes.addressof(buffers)
        inputs = hidden.data_ptr(), address(columns, torch.int32, batch, stream_count, slots)
        sizes = len(caches), batch, stream_count, width, self.heads, self.head_width, self.inner_width, slots, distances
        library.call("decode", library.DecodeArguments(*tables, *inputs, *sizes, DTYPES[cache_dtype]))
        return hidden[:, -1:], caches

    def _layer_weights(self, layer: DecoderLayer) -> Any:
        attention, feed_forward, all_heads = layer.attention, layer.feed_forward, self.heads * self.head_width
        parts = getattr(feed_forward, "_modules", {})
        if "CoreNet" in parts and [type(part) for part in parts["CoreNet"]][2::2] == [type(attention.drop)] * 2:
            widen, activation, _, narrow = list(parts["CoreNet"])[:4]
            fused, output = _weights_of(attention.qkv_net), _weights_of(attention.o_net)
            projections = [fused.rows(start, start + all_heads) for start in range(0, 3 * all_heads, all_heads)]
            has_usual_order = len(parts["CoreNet"]) == 5 and feed_forward.pre_lnorm == layer.pre_norm
        elif "layer_1" in parts and "seg_embed" in attention._parameters:
            widen, activation, narrow, has_usual_order = (
                parts["layer_1"],
                parts["activation_function"],
                parts["layer_2"],
                True,
            )
            *projections, output = (_xlnet_weights(attention, name) for name in "qkvo")
        else:
            raise _NotCoveredError
        matrices, function = (
            [*projections, output, _weights_of(widen), _weights_of(narrow)],
            activation_number(activation),
        )
        if layer is self.layers[0]:
            self.inner_width, self.model_width = matrices[4].weight.shape
        width, inner = self.model_width, self.inner_width
        shapes = [(width, all_heads)] * 3 + [(all_heads, width), (width, inner), (inner, width)]
        if function is None or not has_usual_order:
            raise _NotCoveredError
        return library.LayerWeights(
            *(self._matrix(weights, *shape) for weights, shape in zip(matrices, shapes, strict=True)),
            self._norm(attention.layer_norm),
            self._norm(feed_forward.layer_norm),
            self._floats(layer.biases.content, self.heads, self.head_width),
            self._floats(layer.biases.position, self.heads, self.head_width),
            function,
            layer.pre_norm,
        )

    def _matrix(self, weights: Weights, inputs: int, outputs: int) -> Any:
        if not (weights.weight.shape == (outputs, inputs) and weights.weight.is_cpu and weights.is_covered()):
            raise _NotCoveredError
        if self.copies_to_bfloat16 and weights.weight.dtype == torch.float32:
            weights = weights._replace(weight=weights.weight.bfloat16())
        self.tensors += [part.untyped_storage() for part in weights if part is not None]
        return weights.as_matrix(inputs, outputs)

    def _norm(self, norm: nn.Module) -> Any:
        if type(norm) is not nn.LayerNorm:
            raise _NotCoveredError
        return library.Norm(
            self._floats(norm.weight, self.model_width), self._floats(norm.bias, self.model_width), norm.eps
        )

    def _floats(self, tensor: Tensor | None, *shape: int) -> int | None:
        if tensor is None or (tensor.dtype, tensor.shape, tensor.is_contiguous()) != (torch.float32, shape, True):
            raise _NotCoveredError
        self.tensors.append(tensor.untyped_storage())
        return address(tensor, torch.float32, *shape)


def _weights_of(layer: Any) -> Weights:
    if type(layer) is Int8Linear and not layer.training:
        return layer.kernel_weights()
    if type(layer) is not nn.Linear:
        raise _NotCoveredError
    return Weights(layer.weight, layer.bias)


def _xlnet_weights(attention: Any, name: str) -> Weights:
    projection = getattr(attention, name)
    if not isinstance(projection, Tensor):
        return _weights_of(projection)
    return Weights(projection.flatten(1) if name == "o" else projection.flatten(1).t())


def kv_cache_dtype(attention: Any) -> torch.dtype | None:
    """An int8 model reads its KV cache in float16, whose rounding is far below that of its matmuls."""
    projection = attention._modules.get("qkv_net") or attention._modules.get("k")
    is_large_int8 = type(projection) is Int8Linear and projection.in_features >= MIN_WIDTH_FOR_HALF_CACHE
    return torch.float16 if is_large_int8 and library.load() is not None else None
