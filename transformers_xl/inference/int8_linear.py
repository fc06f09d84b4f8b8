"""A linear layer that multiplies in 8-bit integers, with one scale for each token and each output channel."""

import warnings
from types import SimpleNamespace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

WEIGHT_LIMIT = 64
"""Without VNNI a processor adds two products in 16 bits and saturates silently. 2 x 255 x 64 just fits, so every
processor computes the exact integer product."""
FBGEMM_ENGINES = ("x86", "fbgemm")


class Int8Linear(nn.Module):
    """Stands in for an `nn.Linear`. Its state is `int8_weight` [O, I], `scale` [O] and perhaps `bias` [O]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        weight = weight.detach().float()
        largest = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1))
        scale = (largest / WEIGHT_LIMIT).clamp_(min=torch.finfo(torch.float32).tiny)
        state = {"int8_weight": (weight / scale[:, None]).round_().to(torch.int8), "scale": scale}
        self._set_state(state if bias is None else state | {"bias": bias})

    def forward(self, input: Tensor) -> Tensor:
        if self.training or (input.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError("An int8 model is for inference and has no gradients. Train the float model instead.")
        if not input.is_cpu:
            raise RuntimeError(f"An int8 model runs on the CPU, not on {input.device}. Use the float model there.")
        if torch.compiler.is_exporting():
            raise RuntimeError("An int8 model cannot be exported. Export the float model instead.")
        if input.dim() < 2 or input.dtype != torch.float32:
            rows = self.forward(torch.atleast_2d(input).float())
            return rows.view(*input.shape[:-1], self.out_features).to(input.dtype)
        # The kernel spreads 256 levels over the range of its whole input. With each token stretched to [0, 1], these
        # are each token's own levels, whatever else is in the batch.
        low = input.amin(dim=-1, keepdim=True)
        span = input.amax(dim=-1, keepdim=True).sub_(low)
        output = self._product((input - low).div_(span))
        output = output.mul_(span) if self.bias is None else torch.addcmul(self.bias, output, span, out=output)
        return output.addcmul_(low, self._row_sums)

    def _product(self, stretched: Tensor) -> Tensor:
        """A row that is constant or not finite holds NaN here. Its span then decides its result."""
        if self._packed.engine in FBGEMM_ENGINES:  # These can be told the range, which spares them two passes.
            product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
            output = product(stretched, 1 / 255, 0, self._packed.weight)
        else:
            output = torch.ops.quantized.linear_dynamic(stretched.nan_to_num_(0.0), self._packed.weight)
        return cast(Tensor, output)

    @property
    def weight(self) -> Tensor:
        """For the models that look at a layer's weight, mostly for its dtype or shape."""
        return _ReadOnlyWeight(self)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _set_state(self, state: dict[str, Tensor]) -> None:
        """The kernel's layout is the only copy of the weights, and the rest are no buffers, so `.to()` leaves them."""
        integers = state["int8_weight"].contiguous()
        self.scale = state["scale"].to(torch.float32, copy=True)
        self.bias = state["bias"].detach().to(torch.float32, copy=True) if "bias" in state else None
        self._row_sums = integers.sum(dim=1, dtype=torch.int32) * self.scale
        with warnings.catch_warnings(action="ignore"):  # Deprecated, but its successor takes 4x as long for one token.
            zeros = torch.zeros(self.out_features, dtype=torch.long)
            weight = torch._make_per_channel_quantized_tensor(integers, self.scale.double(), zeros, 0)
            packed = torch.ops.quantized.linear_prepack(weight, None)
        # Wrapped, or `torch.export` would stumble over it before `forward` can say why.
        self._packed = SimpleNamespace(weight=packed, engine=torch.backends.quantized.engine)

    def _state(self) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore"):
            weight, _ = torch.ops.quantized.linear_unpack(self._packed.weight)
        state = {"int8_weight": weight.int_repr(), "scale": self.scale}
        return state if self.bias is None else state | {"bias": self.bias}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = self._state()
        given = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        missing_keys += [prefix + name for name in own.keys() - given.keys()]
        unexpected_keys += [prefix + name for name in given.keys() - own.keys()]
        if "weight" in given:
            error_msgs.append(f"{prefix}weight is not int8. Load it into the float model, and quantize that.")
        elif wrong := [name for name in own.keys() & given.keys() if given[name].shape != own[name].shape]:
            error_msgs += [f"{prefix}{name} must have the shape {list(own[name].shape)}." for name in wrong]
        else:
            self._set_state({name: given.get(name, tensor) for name, tensor in own.items()})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": self._state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_state(state["_packed"])


class _ReadOnlyWeight(Tensor):
    """The float32 matrix that a layer stands for. It is unpacked only when something computes with it."""

    layer: Int8Linear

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
        args, kwargs = tree_map_only(cls, cls._unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _unpacked(self) -> Tensor:
        return self.layer._state()["int8_weight"] * self.layer.scale[:, None]
