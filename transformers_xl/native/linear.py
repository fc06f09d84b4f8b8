"""Linear layers: in int8 for any number of tokens, and in floats for the few tokens of a decoding step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import library
from .library import DTYPES, address, can_read

MAX_FEW_ROWS = 8
"""Up to this many tokens, a matmul is memory-bound."""


class Weights(NamedTuple):
    weight: Tensor
    """[outputs, inputs]. A float matrix may be the transpose of a contiguous one."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    row_sums: Tensor | None = None

    def is_covered(self) -> bool:
        weight, bias = self.weight, self.bias
        is_dense = weight.is_contiguous() or (weight.dtype != torch.int8 and weight.t().is_contiguous())
        has_plain_bias = bias is None or (bias.dtype == torch.float32 and bias.is_contiguous())
        return weight.dtype in (torch.float32, torch.bfloat16, torch.int8) and is_dense and has_plain_bias

    def rows(self, start: int, stop: int) -> "Weights":
        return Weights._make(None if part is None else part[start:stop] for part in self)

    def as_matrix(self, inputs: int, outputs: int) -> Any:
        weight, is_transposed = self.weight, not self.weight.is_contiguous()
        shape = (inputs, outputs) if is_transposed else (outputs, inputs)
        start = address(weight.t() if is_transposed else weight, weight.dtype, *shape)
        by_output = [address(part, torch.float32, outputs) for part in self[1:]]
        return library.Matrix(start, DTYPES[weight.dtype], is_transposed, inputs, outputs, *by_output)


def few_rows_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` without gradients, for float32 tensors."""
    weights, width = Weights(weight, bias), weight.shape[1]
    is_few = 0 < inputs.numel() <= MAX_FEW_ROWS * width and inputs.shape[-1] == width
    return multiply(inputs, weights) if is_few and can_read(inputs, weight) and weights.is_covered() else None


def multiply(inputs: Tensor, weights: Weights) -> Tensor:
    """[..., inputs] -> [..., outputs]. With int8 weights, each token's inputs are quantised first."""
    outputs, width = weights.weight.shape
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    result = rows.new_empty(*inputs.shape[:-1], outputs)
    if result.numel():
        source = address(rows, torch.float32, len(rows), width)
        arguments = library.LinearArguments(weights.as_matrix(width, outputs), source, result.data_ptr(), len(rows))
        is_large_int8 = weights.weight.dtype == torch.int8 and len(rows) > MAX_FEW_ROWS
        library.call("int8_matmul" if is_large_int8 else "few_rows_linear", arguments)
    return result
