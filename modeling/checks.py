"""Checks of what callers pass to `forward`, and the one way in which Python reads a tensor's values there."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from transformers import PreTrainedConfig

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., object])
IGNORE_INDEX = -100
_NUMPY_DTYPES: dict[torch.dtype, type] = {torch.bool: np.bool_, torch.int32: np.int32, torch.int64: np.int64}
NOT_ONE_HOT = -2


def is_tracing() -> bool:
    """Whether a compiler, an exporter, `torch.func`, forward-mode AD or a CUDA graph needs this call to stay plain."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():  # type: ignore[attr-defined]
        return True
    return forward_ad._current_level >= 0 or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace: torch 2.10's compiler answers True in any compiled function."""
    return torch.compiler.is_exporting()


def not_compiled(function: AnyFunction) -> AnyFunction:
    return cast(AnyFunction, torch.compiler.disable(function))


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read this tensor's values, to check them or to skip needless work."""
    return not (is_tracing() or tensor.is_meta or isinstance(tensor, FakeTensor))


class HostCopy:
    """A small tensor whose values Python will need.

    Reading values from a GPU makes the host wait for it. So a call first creates all its copies with one list as their
    `transfer`, and the first `read` fetches them together.
    """

    def __init__(self, tensor: Tensor, transfer: "list[HostCopy] | None" = None) -> None:
        self.tensor, self._transfer = tensor, [] if transfer is None else transfer
        self._values: NDArray[Any] | None = None
        self._is_unread = has_values(tensor)
        if self._is_unread:
            self._transfer.append(self)

    def read(self) -> NDArray[Any] | None:
        """The values, or None if they may not be read. A tensor of floats comes as its raw bytes."""
        if self._is_unread:
            copies = [copy for copy in self._transfer if copy._is_unread and copy.tensor.device == self.tensor.device]
            dense = [copy.tensor.detach().contiguous() for copy in copies]
            parts = [tensor.as_strided([tensor.numel()], [1]).view(torch.uint8) for tensor in dense]
            unused = torch.cat(parts).cpu().numpy()
            for copy, part in zip(copies, parts, strict=True):
                raw, unused, dtype = unused[: len(part)], unused[len(part) :], _NUMPY_DTYPES.get(copy.tensor.dtype)
                copy._values, copy._is_unread = raw.view(dtype).reshape(copy.tensor.shape) if dtype else raw, False
                self._transfer.remove(copy)
        return self._values


def refuse_if(is_wrong: HostCopy, message: str) -> None:
    """`is_wrong` is one boolean. A compiled graph cannot raise Python's errors, so it gets an assertion."""
    if is_wrong.read():
        raise ValueError(message)
    if torch.compiler.is_compiling() and not is_exporting():
        torch._assert_async(~is_wrong.tensor, message)


def check_tokens(input_ids: Tensor | None, inputs_embeds: Tensor | None, config: PreTrainedConfig) -> tuple[int, int]:
    """The batch size and the length of the one input that was given."""
    tokens = input_ids if inputs_embeds is None else inputs_embeds
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    name = "input_ids" if inputs_embeds is None else "inputs_embeds"
    if not isinstance(tokens, Tensor):
        raise TypeError(f'{name} must be a tensor, not a {type(tokens).__name__}. Tokenize with return_tensors="pt".')
    if input_ids is not None and input_ids.dim() != 2:
        raise ValueError(f"input_ids must have the shape [batch, length], but has {list(tokens.shape)}.")
    if inputs_embeds is not None and (tokens.dim() != 3 or tokens.shape[2] != config.d_model):
        raise ValueError(
            f"inputs_embeds must have the shape [batch, length, {config.d_model}], but has {list(tokens.shape)}."
        )
    if tokens.numel() == 0:
        raise ValueError(f"{name} is empty (shape {list(tokens.shape)}). The model needs at least one token.")
    if input_ids is not None and input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids must hold integers (torch.long), not {input_ids.dtype}.")
    return tokens.shape[0], tokens.shape[1]


def check_ids(name: str, ids: HostCopy, count: int, reason: str, ignored: int | None = None) -> None:
    """Require integers from 0 to `count` - 1, apart from `ignored`. The `reason` may have a `{}` for the count."""
    if ids.tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold integers (torch.long), not {ids.tensor.dtype}.")
    if (values := ids.read()) is not None:
        wrong = values[((values < 0) | (values >= count)) & (values != ignored)]
        if wrong.size:
            raise ValueError(
                f"{name} holds {wrong[0]}, which is out of range: {reason.format(count)} (0 to {count - 1})."
            )


def check_shape(name: str, tensor: Tensor, *shape: int) -> Tensor:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must have the shape {list(shape)} to match the input, but has {list(tensor.shape)}.")
    return tensor


def check_resets(resets: Tensor, hidden: Tensor) -> Tensor:
    """[B, T] booleans beside the embedded input [B, T, C], from flags of any dtype."""
    if not isinstance(resets, Tensor):
        raise TypeError(f"resets must be a tensor of booleans [batch, length], not a {type(resets).__name__}.")
    return check_shape("resets", resets, *hidden.shape[:2]).to(hidden.device, torch.bool)


def padding_mask(attention_mask: Tensor | None, input_mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    """[B, T] true at tokens and false at padding, from either convention and any dtype."""
    if input_mask is None:
        return None if attention_mask is None else check_shape("attention_mask", attention_mask, batch, length) != 0
    if attention_mask is not None:
        raise ValueError("Pass attention_mask (1 for a token) or input_mask (1 for padding), not both.")
    return check_shape("input_mask", input_mask, batch, length) == 0


def positions_to_predict(mapping: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor:
    """XLNet's targets [B, P], from `target_mapping` or from `target_positions`. They still need `check_targets`."""
    if positions is not None:
        if mapping is not None:
            raise ValueError("Pass target_mapping or target_positions, not both.")
        check_shape("target_positions", positions, batch, positions.shape[-1])
        if positions.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"target_positions must hold integers (torch.long), not {positions.dtype}.")
        return positions.long()
    assert mapping is not None
    if mapping.dim() != 3 or mapping.shape[0] not in (1, batch) or mapping.shape[2] != length:
        raise ValueError(f"target_mapping must have the shape [{batch}, targets, {length}], not {list(mapping.shape)}.")
    is_used, positions = (mapping == 1).long().max(dim=-1)
    positions = positions.masked_fill(is_used == 0, -1).masked_fill((mapping != 0).sum(dim=-1) > is_used, NOT_ONE_HOT)
    return positions.expand(batch, -1)


def check_targets(positions: HostCopy, length: int, is_from_mapping: bool) -> None:
    if is_from_mapping and (values := positions.read()) is not None and (values == NOT_ONE_HOT).any():
        raise ValueError("Each row of target_mapping must hold a single 1, or only zeros.")
    check_ids("target_positions", positions, length + 1, f"the input has {length} tokens", ignored=-1)
