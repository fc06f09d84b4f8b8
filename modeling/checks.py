"""Checks of what callers pass to `forward`, with messages that name the cause."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .memory import Memory
from .tracing import has_values, size

IGNORE_INDEX = -100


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
    """[B, T] true at real tokens, from either convention and any dtype."""
    if input_mask is None:
        return None if attention_mask is None else check_shape("attention_mask", attention_mask, batch, length) != 0
    if attention_mask is not None:
        raise ValueError("Pass attention_mask (1 for a token) or input_mask (1 for padding), not both.")
    return check_shape("input_mask", input_mask, batch, length) == 0


def as_memory(mems: Sequence[Tensor] | None, depth: int, hidden: Tensor) -> Memory | None:
    """Check `mems` against the embedded input [B, T, C]. None and a list of None mean that there is none."""
    if mems is None or all(state is None for state in mems):
        return None
    if len(mems) != depth:
        raise ValueError(f"mems has {len(mems)} layers, but the model has {depth}.")
    batch, _, width = hidden.shape
    first = mems[0]
    for state in mems:
        if not isinstance(state, Tensor) or state.dim() != 3:
            found = list(state.shape) if isinstance(state, Tensor) else type(state).__name__
            raise ValueError(f"Each entry of mems must be a tensor [length, batch, d_model], but one is {found}.")
        if state.shape == (first.shape[0], batch, width):
            continue
        if state.shape[1] != batch:
            raise ValueError(
                f"mems has batch size {state.shape[1]}, but the input has batch size {batch}. "
                "Use mems.select_rows(...) to keep some rows, or mems=None to start afresh."
            )
        if state.shape[2] != width:
            raise ValueError(f"mems has width {state.shape[2]}, but the model has width {width}.")
        raise ValueError(f"The layers of mems differ in length: {first.shape[0]} and {state.shape[0]}.")
    memory = mems if isinstance(mems, Memory) else Memory(mems)
    if memory.attention_mask is not None:
        check_shape("The attention_mask of mems", memory.attention_mask, batch, memory[0].shape[0])
    return memory if memory[0].dtype == hidden.dtype else memory.to(hidden.dtype)
