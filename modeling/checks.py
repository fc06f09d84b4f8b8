"""Checks of what callers pass to `forward`, and the one way in which Python reads a tensor's values there."""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses import FakeTensor
from transformers import PreTrainedConfig

IGNORE_INDEX = -100
_NUMPY_DTYPES: dict[torch.dtype, type] = {torch.bool: np.bool_, torch.int32: np.int32, torch.int64: np.int64}
_UNREAD = threading.local()
"""For each device, this thread's `HostCopy`s that are not yet fetched."""


def is_tracing() -> bool:
    """Whether `torch.compile`, an exporter, `torch.func` or a CUDA graph handles this call. Then it must stay plain."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():  # type: ignore[attr-defined]
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace: torch 2.10's compiler answers True in any compiled function."""
    return torch.compiler.is_exporting()


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read this tensor's values, to check them or to skip needless work."""
    return not (is_tracing() or tensor.is_meta or isinstance(tensor, FakeTensor))


class HostCopy:
    """A small tensor whose values Python will need.

    Reading values from a GPU makes the host wait for it. So a call first creates all its copies, and the first `read`
    fetches them in one transfer.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._values: NDArray[Any] | None = None
        # `generate` marks the tokens that it chose itself, which need no check.
        self._is_unread = has_values(tensor) and "is_generated" not in vars(tensor)
        if self._is_unread:
            vars(_UNREAD).setdefault(str(tensor.device), []).append(self)

    def read(self) -> NDArray[Any] | None:
        """The values, or None if they may not be read. A tensor of floats comes as its raw bytes."""
        if self._is_unread:
            copies, parts = vars(_UNREAD).pop(str(self.tensor.device), []), []
            copies += [] if self in copies else [self]  # Another thread may have created this one.
            for copy in copies:
                dense = copy.tensor.detach().contiguous()
                parts.append(dense.as_strided([dense.numel()], [1]).view(torch.uint8))
            unused = torch.cat(parts).cpu().numpy()
            for copy, part in zip(copies, parts, strict=True):
                raw, unused, dtype = unused[: len(part)], unused[len(part) :], _NUMPY_DTYPES.get(copy.tensor.dtype)
                copy._values, copy._is_unread = raw.view(dtype).reshape(copy.tensor.shape) if dtype else raw, False
        return self._values


def size(tensor: Tensor, dim: int) -> int:
    """A size to compute with. TorchScript's tracer gives sizes as tensors, so there it becomes a constant."""
    length = tensor.shape[dim]
    return int(length) if type(length) is Tensor else length  # type: ignore[comparison-overlap]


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
    return size(tokens, 0), size(tokens, 1)


def check_ids(name: str, ids: HostCopy, count: int, reason: str, ignored: int | None = None) -> None:
    """Require integers from 0 to `count` - 1, apart from `ignored`."""
    if ids.tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold integers (torch.long), not {ids.tensor.dtype}.")
    if (values := ids.read()) is not None:
        wrong = values[((values < 0) | (values >= count)) & (values != ignored)]
        if wrong.size:
            raise ValueError(f"{name} holds {wrong[0]}, which is out of range: {reason} (0 to {count - 1}).")


def check_shape(name: str, tensor: Tensor, *shape: int) -> Tensor:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must have the shape {list(shape)} to match the input, but has {list(tensor.shape)}.")
    return tensor


def check_resets(resets: Tensor, hidden: Tensor) -> HostCopy:
    """[B, T] booleans beside the embedded input [B, T, C], from flags of any dtype."""
    if not isinstance(resets, Tensor):
        raise TypeError(f"resets must be a tensor of booleans [batch, length], not a {type(resets).__name__}.")
    return HostCopy(check_shape("resets", resets, *hidden.shape[:2]).to(hidden.device, torch.bool))


def padding_mask(attention_mask: Tensor | None, input_mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    """[B, T] true at tokens and false at padding, from either convention and any dtype."""
    if input_mask is None:
        return None if attention_mask is None else check_shape("attention_mask", attention_mask, batch, length) != 0
    if attention_mask is not None:
        raise ValueError("Pass attention_mask (1 for a token) or input_mask (1 for padding), not both.")
    return check_shape("input_mask", input_mask, batch, length) == 0
