"""Checks of what callers pass to `forward`, and of whether Python may look at a tensor's values at all."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from transformers import PreTrainedConfig

IGNORE_INDEX = -100


def is_tracing() -> bool:
    """Whether `torch.compile`, an exporter or a CUDA graph records this call. Then nothing may depend on values."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read this tensor's values, to check them or to skip needless work."""
    return not (is_tracing() or tensor.is_meta or isinstance(tensor, FakeTensor))


def is_surely(condition: Tensor) -> bool:
    """Whether all entries are known to be true."""
    return has_values(condition) and bool(condition.all())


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
    if input_ids is not None:
        check_ids("input_ids", input_ids, config.vocab_size, f"the vocabulary has {config.vocab_size} tokens")
    return size(tokens, 0), size(tokens, 1)


def check_ids(name: str, ids: Tensor, count: int, reason: str, ignored: int | None = None) -> None:
    """Require integers from 0 to `count` - 1, apart from `ignored`."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must hold integers (torch.long), not {ids.dtype}.")
    if not has_values(ids) or not ids.numel():
        return
    lowest, highest = ids.aminmax()
    if int(lowest) >= 0 and int(highest) < count:
        return
    wrong = (ids < 0) | (ids >= count)
    if ignored is not None:
        wrong &= ids != ignored
    if wrong.any():
        raise ValueError(f"{name} holds {ids[wrong][0].item()}, which is out of range: {reason} (0 to {count - 1}).")


def check_shape(name: str, tensor: Tensor, *shape: int) -> Tensor:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must have the shape {list(shape)} to match the input, but has {list(tensor.shape)}.")
    return tensor


def check_unset(**arguments: object) -> None:
    """Refuse a value for arguments that other libraries pass to every model, and that mean nothing to this one."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"This model has no use for {name}: leave it out, or pass None.")


def check_resets(resets: Tensor | None, hidden: Tensor) -> Tensor | None:
    """[B, T] booleans beside the embedded input [B, T, C], from flags of any dtype."""
    if resets is None:
        return None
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
