"""Linear layers: in int8, under bfloat16 autocast, and in float32 for the few tokens of a decoding step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import library
from .library import DTYPES, address, can_read
from .sharing import no_sharing

MAX_FEW_ROWS = 8
"""Up to this many tokens, a matmul is memory-bound."""


class Weights(NamedTuple):
    weight: Tensor
    """[outputs, inputs]. A float matrix may be the transpose of a contiguous one."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    row_sums: Tensor | None = None

    def is_covered(self) -> bool:
        weight, vectors = self.weight, [part for part in self[1:] if part is not None]
        is_dense = weight.is_contiguous() or (weight.dtype != torch.int8 and weight.t().is_contiguous())
        has_plain_vectors = all(part.dtype == torch.float32 and part.is_contiguous() for part in vectors)
        return weight.dtype in DTYPES and is_dense and has_plain_vectors

    def rows(self, start: int, stop: int) -> "Weights":
        return Weights._make(None if part is None else part[start:stop] for part in self)

    def as_matrix(self, inputs: int, outputs: int) -> Any:
        weight, is_transposed = self.weight, not self.weight.is_contiguous()
        shape = (inputs, outputs) if is_transposed else (outputs, inputs)
        start = address(weight.t() if is_transposed else weight, weight.dtype, *shape)
        by_output = [address(part, torch.float32, outputs) for part in self[1:]]
        return library.Matrix(start, DTYPES[weight.dtype], is_transposed, inputs, outputs, *by_output)


def native_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` without gradients, for float32 tensors or under bfloat16 autocast."""
    weights, width, is_autocast = Weights(weight, bias), weight.shape[1], torch.is_autocast_enabled("cpu")
    is_faster = inputs.numel() <= MAX_FEW_ROWS * width or (is_autocast and library.has_fast_bfloat16())
    if not (is_faster and inputs.shape[-1] == width and can_read(inputs, weight) and weights.is_covered()):
        return None
    return multiply(inputs, weights, torch.bfloat16 if is_autocast else torch.float32)


def multiply(inputs: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    """[..., inputs] -> [..., outputs] in `dtype`. With int8 weights, each token's inputs are quantised first.

    Many tokens are multiplied with float weights in bfloat16, if the processor has that.
    """
    outputs, width = weights.weight.shape
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    is_few = len(rows) <= MAX_FEW_ROWS
    rows = rows.float() if is_few or weights.weight.dtype == torch.int8 else rows
    result = rows.new_empty(
        *inputs.shape[:-1], outputs, dtype=torch.float32 if is_few or dtype not in DTYPES else dtype
    )
    if result.numel():
        with no_sharing:
            tensors = address(rows, rows.dtype, len(rows), width), result.data_ptr()
            dtypes = DTYPES[rows.dtype], DTYPES[result.dtype]
            arguments = library.LinearArguments(weights.as_matrix(width, outputs), *tensors, *dtypes, len(rows))
            library.call("few_rows_linear" if is_few else "many_rows_linear", arguments)
    return result.to(dtype)
