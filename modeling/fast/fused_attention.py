"""What the C++ and the Triton kernel share: their place in autograd, and an operator that `torch.compile` keeps."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..attention.masks import Mask
from ..checks import is_exporting, is_tracing

MASK_TENSORS = (
    "query_windows",
    "zero_windows",
    "key_mask",
    "position_ids",
    "segment_ids",
    "perm_mask",
    "targets",
    "target_mask",
)
_MASK_SCHEMA = "SymInt memory_len, SymInt segment_len, bool causal, SymInt? window, bool sees_self, SymInt zero_len"
_SCHEMA = f"str kernel, float dropout, {_MASK_SCHEMA}, Tensor? seed, Tensor? {', Tensor? '.join(MASK_TENSORS)}"


class Call(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    """The result comes first, and then anything else that the backward pass needs."""
    mask: Mask
    dropout: float
    seed: Tensor | None


class Kernel(NamedTuple):
    empty_outputs: Callable[[Sequence[Tensor]], list[Tensor]]
    forward: Callable[[Call], None]
    backward: Callable[[Call, Tensor], Sequence[Tensor]]


KERNELS: dict[str, Kernel] = {}


def constant(function: Callable[..., Any]) -> Any:
    """For a fact about the machine, which is looked up once, and outside any trace."""
    cached = cache(function)
    return torch.compiler.assume_constant_result(lambda *arguments: cached(*arguments))


def needs_plain_operators() -> bool:
    """Exported graphs run without this package, and `torch.func` and forward-mode AD have no rule for a kernel."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_exporting() or torch.jit.is_tracing() or is_transformed  # type: ignore[attr-defined]


def fused_attention(kernel: str, inputs: list[Tensor], mask: Mask, dropout: float) -> Any:
    """The result of one of `KERNELS`. The seed is from PyTorch's generator, which gradient checkpointing restores."""
    seed = torch.randint(2**62, (1,), device=inputs[0].device) if dropout else None
    if not is_tracing():  # This skips the dispatcher, and lets the layers share what a kernel derives from the mask.
        return _Eager.apply(KERNELS[kernel], mask, dropout, seed, *inputs)
    sizes = mask.memory_len, mask.segment_len, mask.causal, mask.window, mask.sees_self, mask.zero_len
    return attention(inputs, kernel, dropout, *sizes, seed, *[getattr(mask, name) for name in MASK_TENSORS])[0]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, mask: Mask, dropout: float, seed: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.kernel, ctx.count, ctx.others = kernel, len(inputs), (mask, dropout, seed)
        outputs = kernel.empty_outputs(inputs)
        kernel.forward(Call(inputs, outputs, *ctx.others))
        ctx.save_for_backward(*inputs, *outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        call = Call(saved[: ctx.count], saved[ctx.count :], *ctx.others)
        return None, None, None, None, *ctx.kernel.backward(call, gradient)


def _call_from(inputs: list[Tensor], outputs: list[Tensor], dropout: float, *fields: Any) -> Call:
    memory_len, segment_len, causal, window, sees_self, zero_len, seed, *tensors = fields
    named = dict(zip(MASK_TENSORS, tensors, strict=True), sees_self=sees_self, zero_len=zero_len)
    mask = Mask(memory_len, segment_len, inputs[0].device, causal, window, **named)
    return Call(inputs, outputs, mask, dropout, seed)


@torch.library.custom_op(
    "transformers_xl::attention", mutates_args=(), schema=f"(Tensor[] inputs, {_SCHEMA}) -> Tensor[]"
)
def attention(inputs: list[Tensor], kernel: str, *others: Any) -> list[Tensor]:
    outputs = KERNELS[kernel].empty_outputs(inputs)
    KERNELS[kernel].forward(_call_from(inputs, outputs, *others))
    return outputs


@torch.library.custom_op(
    "transformers_xl::attention_gradients",
    mutates_args=(),
    schema=f"(Tensor[] inputs, Tensor[] outputs, Tensor gradient, {_SCHEMA}) -> Tensor[]",
)
def _gradients(
    inputs: list[Tensor], outputs: list[Tensor], gradient: Tensor, kernel: str, *others: Any
) -> list[Tensor]:
    gradients = KERNELS[kernel].backward(_call_from(inputs, outputs, *others), gradient)
    return [own.to(like.dtype).contiguous() for own, like in zip(gradients, inputs, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    first_tensor = -1 - len(MASK_TENSORS)
    ctx.count, ctx.numbers = len(inputs[0]), inputs[1:first_tensor]
    ctx.save_for_backward(*inputs[0], *output, *inputs[first_tensor:])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    saved, end = ctx.saved_tensors, ctx.count + len(gradients)
    others = *ctx.numbers, *saved[end:]
    return _gradients(saved[: ctx.count], saved[ctx.count : end], gradients[0], *others), *[None] * len(others)


attention.register_fake(lambda inputs, kernel, *_: KERNELS[kernel].empty_outputs(inputs))
attention.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda inputs, *_: [like.new_empty(like.shape) for like in inputs])
