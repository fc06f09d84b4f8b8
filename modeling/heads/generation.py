"""`generate()` with `mems` as its cache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.utils.generic import ModelOutput

from ..memory.recurrence import Memory
from ..padding import padding_first, take_positions


class MemoryGenerationMixin(GenerationMixin):
    """The first step reads the prompt after any `mems`, and each later step reads one token after the memory.

    The memory is part of the model, so `use_cache=False` keeps it, and only projects its keys and values afresh.
    """

    _is_stateful = True  # A sliding memory cannot be wound back, so transformers refuses assisted decoding.

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _next_token_inputs(self, tokens: Tensor) -> dict[str, Any]:
        """What `forward` needs besides `tokens` [B, T, ...] to predict the token after them."""
        raise NotImplementedError

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        mems: Sequence[Tensor] | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        is_first_iteration: bool = False,
        use_cache: bool | None = True,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Segment ids are accepted, since tokenizers return them, but generated text is all one segment."""
        name, tokens = "input_ids", input_ids
        if is_first_iteration or mems is None:
            if inputs_embeds is not None:
                name, tokens = "inputs_embeds", inputs_embeds
            if attention_mask is not None:  # Each prompt must end where its continuation starts.
                order = padding_first(attention_mask != 0)
                tokens, attention_mask = take_positions(tokens, order), take_positions(attention_mask, order)
        else:
            tokens, attention_mask = input_ids[:, -1:], None
        if use_cache is False and isinstance(mems, Memory):
            mems = Memory(mems, mems.attention_mask)
        passed_on = ("output_attentions", "output_hidden_states", "head_mask", "mem_len")
        return {
            name: tokens,
            "attention_mask": attention_mask,
            "mems": mems,
            **self._next_token_inputs(tokens),
            **{key: kwargs[key] for key in passed_on if kwargs.get(key) is not None},
        }

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        # The memory knows the padding from here on, so no mask has to grow with the text.
        return {**model_kwargs, "mems": outputs["mems"], "attention_mask": None}

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Any = None, **model_kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        mems = model_kwargs.get("mems")
        if mems is not None and expand_size > 1:
            memory = mems if isinstance(mems, Memory) else Memory(mems)
            rows = [row for row in range(memory[0].shape[1]) for _ in range(expand_size)]
            model_kwargs["mems"] = memory.select_rows(rows)
        return super()._expand_inputs_for_generation(expand_size, is_encoder_decoder, input_ids, **model_kwargs)  # type: ignore[misc]

    @staticmethod
    def _reorder_cache(mems: Memory, beam_idx: Tensor) -> Memory:
        return mems.select_rows(beam_idx)


def keep_positions(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """transformers' `logits_to_keep` on [B, T, C]: 0 is all positions, n the last n, and a tensor lists them."""
    if isinstance(logits_to_keep, Tensor):
        return hidden[:, logits_to_keep]
    return hidden[:, -logits_to_keep:] if logits_to_keep else hidden


def continuation(tokenizer: Any, ids: list[int], prompt_len: int, **options: Any) -> str:
    """The text that the tokens after the prompt add. Decoded alone, they would lose the space before them."""
    prompt, whole = (str(tokenizer.decode(part, **options)) for part in (ids[:prompt_len], ids))
    return whole[len(prompt) :] if whole.startswith(prompt) else str(tokenizer.decode(ids[prompt_len:], **options))
