"""How XLNet's heads with an output at each position call the base model."""

from typing import Any

from ..checks import HostCopy, check_tokens, is_tracing, padding_mask
from ..heads.long_rows import read_in_segments
from ..heads.segments import segment_len_for
from .targets import check_targets, positions_to_predict


def read_xlnet_rows(
    model: Any, inputs: tuple[Any, ...], options: dict[str, Any], segment_len: int | None = None
) -> Any:
    """The base model's output, from one call or from one for each segment. `inputs` are its first arguments."""
    input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds = inputs[:8]
    batch, length = check_tokens(input_ids, inputs_embeds, model.config)
    size = segment_len_for(model, inputs_embeds if input_ids is None else input_ids, segment_len)
    if size is None:
        return model.transformer(*inputs, return_dict=True, **options)
    if model.config.attn_type == "bi" and model.can_generate() and segment_len is None:
        raise ValueError(
            f"The input is longer than segment_len ({size}), which needs a causal language model, but attn_type is "
            '"bi". Set segment_len to None. To pretrain with memory, use MemoryTrainer with PermutationObjective.'
        )
    each, (use_mems, output_attentions, output_hidden_states) = dict(options), inputs[8:]
    targets = each.pop("target_positions", None)
    if target_mapping is not None or targets is not None:
        targets = positions_to_predict(target_mapping, targets, batch, length)
        check_targets(HostCopy(targets), length, is_from_mapping=target_mapping is not None)
    by_token = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
    by_token |= {"perm_mask": perm_mask, "target_positions": targets}
    by_token |= {name: each.pop(name, None) for name in ("input_q", "resets")}
    each |= {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
    each |= {} if use_mems is None else {"use_cache": use_mems}
    mask = padding_mask(attention_mask, input_mask, batch, length)
    return read_in_segments(model.transformer, size, by_token, mask, mems, each, is_tracing())
