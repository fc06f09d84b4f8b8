"""`generate()` with `mems` as its cache. Every private method of transformers' generation that we override is here."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedTokenizerBase, StoppingCriteriaList
from transformers.utils.generic import ModelOutput

from ..fast.plan import Generation, Hints
from ..long_rows import evaluation_lengths, takes
from ..memory.mems import Memory, contents_of, memory_of, with_rows
from ..padding import padding_first, take_positions
from ..pretrained import RecurrentBaseModel
from .memory_recorder import MemoryRecorder
from .steering import StopStrings, with_own_guidance
from .turns import after_first_turn, with_only_new_tokens

NOT_FOR_FORWARD = (
    *("cache_position", "next_sequence_length", "position_ids", "logits_to_keep"),
    *("recorder", "tokenizer", "resets", "use_mems", "perm_mask", "target_mapping", "mem_len", "segment_len"),
)
"""What transformers passes to every model, and what each step sets itself. All other arguments go to `forward`."""
SHARED_BY_ALL_STEPS = ("mem_len", "segment_len", "clamp_len", "same_length", "generation")


class MemoryGenerationMixin(GenerationMixin):
    """The first step reads the prompt after any `mems`, and each later step reads one token after the memory.

    The memory is part of the model, so `use_cache=False` keeps it, and only drops its KV cache.
    """

    config: Any
    base_model: Any
    _is_stateful = True  # A sliding memory cannot be wound back, so transformers refuses assisted decoding.

    def _next_token_inputs(self, tokens: Tensor) -> dict[str, Any]:
        """What `forward` needs besides `tokens` [B, T, ...] to predict the token after them."""
        raise NotImplementedError

    def _lengths(self, given: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
        """The lengths for `forward`, as `given` or else as in `evaluate`, and the longest context if there is a limit.

        A model without a memory still needs one for the text so far. It keeps what fits in a segment, if that is known.
        """
        lengths = {"mem_len": self.config.mem_len} | evaluation_lengths(self.config)
        context_len = lengths.get("segment_len") if lengths["mem_len"] == 0 and given.get("mem_len") is None else None
        lengths["mem_len"] = lengths["mem_len"] or (max(1, context_len - 1) if context_len else -1)
        if context_len and lengths.get("same_length", self.config.same_length) and not hasattr(self.config, "bi_data"):
            lengths["same_length"] = False
        lengths |= {name: given[name] for name in ("mem_len", "segment_len") if given.get(name) is not None}
        return lengths, context_len

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        mems: Sequence[Tensor] | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        is_first_iteration: bool = False,
        use_cache: bool | None = True,
        cache: None = None,
        past_key_values: None = None,
        generation: Generation | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Segment ids are accepted, since tokenizers return them, but generated text is all one segment.

        The cache is named only so that `generate` accepts it. It has become `mems` by now.
        """
        name, tokens, resets = "input_ids", input_ids, kwargs.get("resets")
        lengths, context_len = self._lengths(kwargs)
        if is_first_iteration or mems is None:
            if inputs_embeds is not None:
                name, tokens = "inputs_embeds", inputs_embeds
            if attention_mask is not None or context_len:  # Each prompt must end where its continuation starts.
                mask = tokens.new_ones(tokens.shape[:2]) if attention_mask is None else attention_mask
                longest = max(1, int((mask != 0).sum(dim=1).max())) if mems is not None else tokens.shape[1]
                order = padding_first(mask != 0)[:, -min(longest, context_len or longest) :]
                tokens, attention_mask = take_positions(tokens, order), take_positions(mask, order)
                resets = None if resets is None else take_positions(resets, order)
            if context_len:
                lengths["mem_len"] = -1  # Any positive length could start the memory with zeros.
        else:
            tokens, attention_mask, resets = input_ids[:, -1:], None, None
            lengths.pop("segment_len", None)
            if context_len and isinstance(mems, Memory) and contents_of(mems).length > lengths["mem_len"]:
                mems = Memory(states[-lengths["mem_len"] :] for states in mems)  # The prompt filled a whole segment.
        if use_cache is False and isinstance(mems, Memory):
            past = contents_of(mems)
            mems = memory_of(past.states, past.mask, past.host_mask)
        inputs = {
            name: tokens,
            "attention_mask": attention_mask,
            "mems": mems,
            **({} if resets is None else {"resets": resets}),
            **self._next_token_inputs(tokens),
            **lengths,
            **{key: value for key, value in kwargs.items() if value is not None and key not in NOT_FOR_FORWARD},
        }
        if generation is not None and takes(type(self).forward, "hints"):  # type: ignore[attr-defined]
            inputs["hints"] = Hints(generation=generation, is_generated=not is_first_iteration and mems is not None)
        return inputs

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _prepare_cache_for_generation(self, *args: object, **kwargs: object) -> bool:
        """`mems` is the cache, so transformers is to build none."""
        return False

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """With `cache_implementation="static"`, our decoder captures its own CUDA graph."""
        return False

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, model_kwargs: dict[str, Any], *args: object, **kwargs: object
    ) -> dict[str, Any]:
        """transformers feeds back only `cache`. The memory knows the padding, so no mask has to grow with the text."""
        if model_kwargs.get("recorder") is not None:
            model_kwargs["recorder"].record(outputs["mems"])
        return {**model_kwargs, "mems": outputs["mems"], "attention_mask": None}

    def _prepare_model_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """The last hook that sees the caller's mask. transformers then drops one that hides nothing."""
        tokens, name, model_kwargs = super()._prepare_model_inputs(*args, **kwargs)  # type: ignore[misc]
        return tokens, name, with_only_new_tokens(tokens, model_kwargs)

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Any = None, **model_kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """transformers repeats only tensors for beams. Also, only by now has it inferred any mask."""
        model_kwargs = after_first_turn(input_ids, model_kwargs)
        mems = model_kwargs.get("mems")
        if mems is not None and expand_size > 1:
            memory = mems if isinstance(mems, Memory) else Memory(mems)
            rows = torch.arange(contents_of(memory).states[0].shape[1]).repeat_interleave(expand_size)
            model_kwargs["mems"] = memory.select_rows(rows)
        return super()._expand_inputs_for_generation(expand_size, is_encoder_decoder, input_ids, **model_kwargs)  # type: ignore[misc]

    def _get_stopping_criteria(
        self,
        generation_config: GenerationConfig,
        stopping_criteria: StoppingCriteriaList | None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> StoppingCriteriaList:
        """transformers' stop strings need a vocabulary that can spell any word, which a word-level one cannot."""
        if generation_config.stop_strings is not None and tokenizer is not None:
            own = StopStrings(tokenizer, generation_config.stop_strings)
            generation_config = copy(generation_config)
            stopping_criteria = StoppingCriteriaList([*(stopping_criteria or []), own])
            generation_config.stop_strings = None
        return super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer)  # type: ignore[misc]

    def _sample(self, input_ids: Any, **options: object) -> object:  # type: ignore[override]
        """Wrapped for the reasons of `_decode`."""
        return self._decode(GenerationMixin._sample, input_ids, **options)

    def _beam_search(self, input_ids: Any, **options: object) -> object:  # type: ignore[override]
        """Wrapped for the reasons of `_decode`."""
        return self._decode(GenerationMixin._beam_search, input_ids, **options)

    def _decode(self, loop: Callable[..., Any], input_ids: Tensor, **options: Any) -> object:
        """Run one of transformers' loops, whose guidance passes a `cache`, and whose last cache belongs to no row."""
        settings, mem_len = options["generation_config"], options.get("mem_len")
        if settings.prefill_chunk_size is not None:  # transformers would cut across the padding of a batch.
            if settings.prefill_chunk_size < 1:
                raise ValueError(f"prefill_chunk_size must be at least 1, not {settings.prefill_chunk_size}.")
            options["segment_len"], settings.prefill_chunk_size = settings.prefill_chunk_size, None
        if mem_len == 0:
            raise ValueError(
                "generate keeps the text so far in the memory, so mem_len cannot be 0. -1 keeps all of it."
            )
        has_beams = settings.num_beams > 1
        wants_cuda_graph = settings.cache_implementation == "static" and not has_beams and input_ids.is_cuda
        options["generation"] = Generation(self.base_model, wants_cuda_graph)
        shared: Any = {name: options.get(name) for name in SHARED_BY_ALL_STEPS}
        options["logits_processor"] = with_own_guidance(options["logits_processor"], settings.num_beams, shared)

        def read_again(tokens: Tensor, mems: Memory, mask: Tensor) -> Memory:
            return self(**self.prepare_inputs_for_generation(tokens, mems, **shared) | {"attention_mask": mask}).mems  # type: ignore[operator, no-any-return]

        recorder = None
        if settings.return_dict_in_generate:
            is_default = getattr(self.base_model.update_memory, "__func__", None) is RecurrentBaseModel.update_memory
            limit, again = self._lengths(options)[0]["mem_len"], None if is_default else read_again
            recorder = MemoryRecorder(options["stopping_criteria"], limit, has_beams, again)
            options |= {"stopping_criteria": recorder, "recorder": recorder}
        output = loop(_BeamSearcher(self, recorder) if has_beams else self, input_ids, **options)
        return output if recorder is None else recorder.with_mems(output, input_ids.shape[1])


class _BeamSearcher:
    """The model, as one beam search sees it. transformers passes no argument of ours to the two methods below."""

    def __init__(self, model: Any, recorder: MemoryRecorder | None) -> None:
        self.model, self.recorder, self.steps = model, recorder, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, **inputs: object) -> Any:
        return self.model(**inputs)

    def _reorder_cache(self, mems: Memory, beam_idx: Tensor) -> Memory:
        """Let each row continue from its beam. The KV cache of bare layers is this search's own, and is edited."""
        past, generated, self.steps = contents_of(mems), self.steps, self.steps + 1
        if past.kv_cache is None or past.kv_cache.fingerprint is None or not past.is_private:
            return with_rows(mems, beam_idx)
        past.kv_cache.reorder_last_slots(beam_idx, generated)
        return mems

    def _update_finished_beams(self, **arguments: Any) -> Any:
        """Only here can we see which finished beams are still in the race, and so whose states must be kept."""
        finished = self.model._update_finished_beams(**arguments)
        if self.recorder is not None:
            self.recorder.note_finished_beams(finished[2])
        return finished


def keep_positions(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """transformers' `logits_to_keep` on [B, T, C]: 0 is all positions, n the last n, and a tensor lists them."""
    if isinstance(logits_to_keep, Tensor) and logits_to_keep.dim():  # The ONNX exporter makes a tensor of the number.
        return hidden[:, logits_to_keep.to(hidden.device)]
    return hidden[:, -int(logits_to_keep) :] if logits_to_keep else hidden


def continuation(tokenizer: Any, ids: list[int], prompt_len: int, **options: Any) -> str:
    """The text that the tokens after the prompt add. Decoded alone, they would lose the space before them."""
    prompt, whole = (str(tokenizer.decode(part, **options)) for part in (ids[:prompt_len], ids))
    return whole[len(prompt) :] if whole.startswith(prompt) else str(tokenizer.decode(ids[prompt_len:], **options))
