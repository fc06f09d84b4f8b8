"""Stop strings and classifier-free guidance, for models whose cache is `mems` and whose vocabulary may be closed."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    PreTrainedTokenizerBase,
    StoppingCriteria,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from ..memory import Memory


class StopStrings(StoppingCriteria):
    """Stops a row when its newest token completes one of the strings."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, strings: str | Sequence[str]) -> None:
        self.tokenizer, self.strings = tokenizer, [strings] if isinstance(strings, str) else list(strings)
        if not (self.strings and all(self.strings)):
            raise ValueError("stop_strings must hold at least one string, and no empty one.")
        # A token is at least a byte. The first of the tail may be decoded without its space, or be half a character.
        self.tail_len = max(len(string.encode()) for string in self.strings) + 4

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Any:
        stops = [self._is_completed(tail) for tail in input_ids[:, -self.tail_len :].tolist()]
        return torch.tensor(stops, device=input_ids.device)

    def _is_completed(self, ids: list[int]) -> bool:
        before, text = str(self.tokenizer.decode(ids[:-1])), str(self.tokenizer.decode(ids))
        old_len = len(commonprefix([before, text]))
        return any(string in text[max(0, old_len - len(string) + 1) :] for string in self.strings)


class _Guidance(UnbatchedClassifierFreeGuidanceLogitsProcessor):
    """Decodes the unconditional text as `generate` does, with a memory of its own."""

    def __init__(self, stock: UnbatchedClassifierFreeGuidanceLogitsProcessor, lengths: dict[str, Any]) -> None:
        vars(self).update(vars(stock))
        self.lengths = lengths
        self.mems: Memory | None = None

    def get_unconditional_logits(self, input_ids: Tensor) -> Tensor:
        context: dict[str, Any] = self.unconditional_context
        prompt, mask = context["input_ids"], context["attention_mask"]
        if self.mems is None and prompt is not None:
            copies = len(input_ids) // len(prompt)
            tokens = prompt.repeat_interleave(copies, 0)
            mask = None if mask is None else mask.repeat_interleave(copies, 0)
        else:
            tokens, mask = input_ids[:, -1:], None
        inputs = self.model.prepare_inputs_for_generation(tokens, self.mems, mask, **self.lengths)
        output = self.model(**inputs, return_dict=True)
        self.mems = output.mems
        logits: Tensor = output.logits
        return logits


def with_own_guidance(processors: LogitsProcessorList, num_beams: int, lengths: dict[str, Any]) -> LogitsProcessorList:
    is_stock = [type(processor) is UnbatchedClassifierFreeGuidanceLogitsProcessor for processor in processors]
    if any(is_stock) and num_beams > 1:
        raise ValueError("guidance_scale does not go with beam search: the unconditional text cannot follow the beams.")
    return LogitsProcessorList(
        _Guidance(p, lengths) if stock else p for p, stock in zip(processors, is_stock, strict=True)
    )
