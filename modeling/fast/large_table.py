"""An embedding whose gradient is added into that of the softmax which shares its weights.

A step uses a few hundred of WikiText-103's 267,735 rows. PyTorch would still fill a second 440 MB gradient for them,
and allocating that much memory is slow on a CPU.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import is_tracing

MIN_WEIGHTS = 2**24
"""A smaller table is a plain `nn.Embedding`."""


def embedding_table(rows: int, width: int) -> nn.Embedding:
    return (LargeTable if rows * width >= MIN_WEIGHTS else nn.Embedding)(rows, width)


class LargeTable(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        has_options = self.sparse or self.scale_grad_by_freq or self.max_norm or self.padding_idx is not None
        is_plain = type(self.weight) is nn.Parameter and self.weight.is_cpu and not has_options
        if is_tracing() or not (self.training and is_plain):
            return super().forward(input)
        rows: Tensor = _LookUp.apply(self.weight, input)
        return rows


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        weight, ids, rows = ctx.weight, ctx.saved_tensors[0].flatten(), grad.flatten(0, -2)
        if weight._backward_hooks or torch.is_grad_enabled():  # Those hooks would run before the rows are added.
            return rows.new_zeros(weight.shape).index_add_(0, ids, rows), None

        def add_rows(total: Tensor) -> Tensor:
            """`total` is autograd's own sum of the zeros below and the weight's other gradients."""
            hook.remove()
            return total.contiguous().index_add_(0, ids, rows)

        hook = weight.register_hook(add_rows)
        return rows.new_zeros(()).expand_as(weight), None
