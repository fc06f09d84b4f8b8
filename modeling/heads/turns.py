"""A second turn of `generate`, whose input begins with the text that the memory has already read."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..memory.mems import Memory, contents_of

CACHE_NAMES = ("cache", "past_key_values")
"""What transformers calls the cache, depending on its release."""


def with_only_new_tokens(tokens: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """transformers also takes a cache with only the new `tokens` and a mask for the whole text. That is our `mems`."""
    given = [name for name in (*CACHE_NAMES, "mems") if arguments.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"Pass only one of {' and '.join(given)}. They are names for the same thing.")
    mask = arguments.get("attention_mask")
    if not given or mask is None or mask.shape[1] <= tokens.shape[1]:
        return arguments
    return _without_cache(arguments) | {"mems": arguments[given[0]], "attention_mask": mask[:, -tokens.shape[1] :]}


def after_first_turn(input_ids: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """`generate`'s model arguments, with any cache as `mems`, and a mask that hides the tokens that are in it."""
    caches = [arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None]
    arguments = _without_cache(arguments)
    mems, mask = caches[0] if caches else arguments.get("mems"), arguments.get("attention_mask")
    # `mems` may also come with only the new tokens, so there the last generated token must be repeated too.
    has_ids = arguments.get("inputs_embeds") is None
    is_read = _read_tokens(mems, input_ids, also_compared=0 if caches else 1) if has_ids else None
    if is_read is None and caches:
        raise ValueError(
            "past_key_values (or cache) must come from an earlier generate, and input_ids must begin with its output. "
            "To go on from any other memory, pass it as mems, with only the tokens that it lacks."
        )
    if is_read is None:
        return arguments
    is_new = ~is_read if mask is None else ~is_read & (mask.to(is_read.device) != 0)
    if not is_new.any(dim=1).all():
        raise ValueError("The memory has already read all of a row. The input needs at least one token after that.")
    return arguments | {"mems": mems, "attention_mask": is_new}


def _without_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in CACHE_NAMES}


def _read_tokens(mems: object, input_ids: Tensor, also_compared: int) -> Tensor | None:
    """[B, L] true at the tokens that `mems` has read, or None if `input_ids` does not begin with them."""
    if not isinstance(mems, Memory) or (history := contents_of(mems).history) is None:
        return None
    sequences, read_lens = (part.to(input_ids.device) for part in history)
    length = input_ids.shape[1]
    if len(sequences) != len(input_ids) or read_lens.max() + also_compared > length:
        return None
    positions = torch.arange(length, device=input_ids.device)
    differs = F.pad(sequences, (0, length - sequences.shape[1])) != input_ids
    if (differs & (positions < read_lens[:, None] + also_compared)).any():
        return None
    return positions < read_lens[:, None]
