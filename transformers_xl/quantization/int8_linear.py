"""A linear layer that multiplies in 8-bit integers, with one scale for each token and each output channel."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from ..modeling.checks import is_exporting
from ..modeling.fast.cpu_ops import FEW_TOKENS, linear
from ..native.library import can_read
from ..native.linear import Weights, multiply

WEIGHT_LIMIT = 64
"""Without VNNI a processor adds two products in 16 bits and saturates silently. 2 x 255 x 64 just fits, so every
processor computes the exact integer product."""
HAS_INT8_MATMUL = torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
"""On other processors, `torch._int_mm` is a plain loop."""
CACHED_WEIGHTS = 2**19
MIN_WIDTH_FOR_HALF_CACHE = 512
"""A narrower model's KV cache mostly fits the CPU's own cache."""


class Int8Linear(nn.Module):
    """Stands in for an `nn.Linear`. Its state is `int8_weight` [O, I], `scale` [O] and perhaps `bias` [O]."""

    int8_weight: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        weight = weight.detach().float()
        largest = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1))
        scale = (largest / WEIGHT_LIMIT).clamp_(min=torch.finfo(torch.float32).tiny)
        self.register_buffer("int8_weight", (weight / scale[:, None]).round_().to(torch.int8).contiguous())
        self.register_buffer("scale", scale)
        self.register_buffer("bias", None if bias is None else bias.detach().to(torch.float32, copy=True))
        self.sum_rows()

    @classmethod
    def like(cls, layer: Any) -> Self:
        """The int8 form of an `nn.Linear` or of GPT-2's `Conv1D`, whose weight is transposed."""
        return cls(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)

    @staticmethod
    def fault_in(integers: Tensor) -> str | None:
        """Why a stored `int8_weight` cannot be used, if it cannot."""
        fits = integers.dtype == torch.int8 and integers.min() >= -WEIGHT_LIMIT and integers.max() <= WEIGHT_LIMIT
        return None if fits else f"int8_weight must hold int8 values between -{WEIGHT_LIMIT} and {WEIGHT_LIMIT}."

    def sum_rows(self) -> None:
        """Call this after the state has changed."""
        self.row_sums = self.int8_weight.sum(dim=1, dtype=torch.int32) * self.scale

    def kernel_weights(self) -> Weights:
        return Weights(self.int8_weight, self.bias, self.scale, self.row_sums)

    def forward(self, input: Tensor) -> Tensor:
        if self.training or (input.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError("An int8 model is for inference and has no gradients. Train the float model instead.")
        if not input.is_cpu:
            raise RuntimeError(f"An int8 model runs on the CPU, not on {input.device}. Use the float model there.")
        if is_exporting():
            raise RuntimeError("An int8 model cannot be exported. Export the float model instead.")
        if can_read(input) and (weights := self.kernel_weights()).is_covered():
            return multiply(input, weights, input.dtype)
        # The kernel's arithmetic: each token's values become 256 levels between their minimum and their maximum.
        rows = input.reshape(-1, input.shape[-1]).float()
        low, high = rows.amin(dim=-1, keepdim=True), rows.amax(dim=-1, keepdim=True)
        step, levels = (high - low) / 255, (rows - low).mul_((255 / (high - low)).nan_to_num_(0.0, 0.0)).round_()
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            sums = self._integer_sums(levels.sub_(128))
            output = sums.mul_(step).mul_(self.scale).addcmul_(low.add(step, alpha=128), self.row_sums)
        output = output if self.bias is None else output.add_(self.bias)
        return output.view(*input.shape[:-1], self.out_features).to(input.dtype)

    def _integer_sums(self, levels: Tensor) -> Tensor:
        """[N, I] whole numbers from -128 to 127 -> [N, O], in floats."""
        if HAS_INT8_MATMUL and torch.backends.mkldnn.enabled:
            return torch._int_mm(levels.to(torch.int8), self.int8_weight.contiguous().t()).float()
        # For a few tokens, reading the weights takes all the time. So their floats must stay in the CPU's cache.
        rows = self.out_features if len(levels) > FEW_TOKENS else max(1, CACHED_WEIGHTS // self.in_features)
        parts = [linear(levels, part.float()) for part in self.int8_weight.split(rows)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    @property
    def weight(self) -> Tensor:
        """For the models that look at a layer's weight, mostly for its dtype or shape."""
        return _ReadOnlyWeight(self)

    @property
    def kv_cache_dtype(self) -> torch.dtype | None:
        """bfloat16 has the range of float32, and rounds less than this layer does."""
        return torch.bfloat16 if self.in_features >= MIN_WIDTH_FOR_HALF_CACHE and can_read(self.scale) else None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _apply(self, fn: object, recurse: bool = True) -> Self:
        """`Module.to` must neither round the scales nor move them."""
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        errors, integers = others[-1], state_dict.get(f"{prefix}int8_weight")
        # A saved model has a `weight` beside the integers, which only stops other programs from loading it.
        if state_dict.pop(f"{prefix}weight", None) is not None and integers is None:
            errors.append(f"{prefix}weight is not int8. Load it into the float model, and quantize that.")
        elif integers is not None and (fault := self.fault_in(integers)):
            errors.append(prefix + fault)
        else:
            super()._load_from_state_dict(state_dict, prefix, *others)
            self.sum_rows()


class _ReadOnlyWeight(Tensor):
    """The float32 matrix that a layer stands for. It is computed only when something uses its values."""

    layer: Int8Linear
    _is_hf_initialized = True  # `from_pretrained` would otherwise draw new values for it.

    def __new__(cls, layer: Int8Linear) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, (layer.out_features, layer.in_features), dtype=torch.float32)
        weight.layer = layer
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # Also `.data`, through which adapters are merged.
            return cls(args[0].layer)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("int8 weights cannot be changed. Change the float model, and quantize it again.")
        args, kwargs = tree_map_only(cls, cls._dequantised, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _dequantised(self) -> Tensor:
        return self.layer.int8_weight * self.layer.scale[:, None]
