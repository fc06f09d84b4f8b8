"""Transformer-XL (Dai, Yang et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..attention.masks import Mask
from ..attention.relative import Attend, Biases, encode_distances, naive_attention, split_heads, with_head_mask
from ..attention.resets import with_resets
from ..checks import HostCopy, check_ids, check_resets, check_tokens, has_values, padding_mask
from ..fast.attention import ATTENTION_KERNELS
from ..fast.dispatch import choose_fast_path, with_kv_cache_in_generate
from ..layers import VariationalDropout, drop_words, mark_used
from ..memory import Memory
from ..memory.recurrence import Recurrence, as_memory
from ..outputs import BaseOutput, honours_return_dict
from ..pretrained import config_fields
from .adaptive import AdaptiveEmbedding
from .config import TransfoXLConfig
from .pretrained import StoredFrequencies, TransfoXLPreTrainedModel


def _dropout(config: TransfoXLConfig, probability: float | None = None) -> nn.Dropout:
    kind = VariationalDropout if config.variational_dropout else nn.Dropout
    return kind(config.dropout if probability is None else probability)


class TransfoXLAttention(nn.Module):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.n_head, self.pre_lnorm, width = config.n_head, config.pre_lnorm, config.n_head * config.d_head
        self.qkv_net = nn.Linear(config.d_model, 3 * width, bias=False)
        self.r_net = nn.Linear(config.d_model, width, bias=False)
        self.o_net = nn.Linear(width, config.d_model, bias=False)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_epsilon)
        self.drop = _dropout(config)
        self.dropatt = nn.Dropout(config.dropatt)
        if config.untie_r:
            self.r_w_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))
            self.r_r_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))

    def forward(
        self,
        hidden: Tensor,
        memory: Any,
        positions: Tensor,
        mask: Mask,
        attend: Attend,
        shared_biases: Biases | None,
        residual: bool = True,
    ) -> tuple[Tensor, Any, Tensor | None]:
        """Dai et al., section 3.3: queries come from the segment, and keys and values from the memory and the segment.

        Args:
            hidden: [B, T, C]
            memory: [B, M, C] this layer's earlier inputs, or an object of the fast path that has their keys and values.
            positions: [1, R, C] the encoded distances.

        Returns the new states [B, T, C], the context from which the next memory is cut, and any attention weights.
        """
        if isinstance(memory, Tensor):
            context = torch.cat([memory.to(hidden), hidden], dim=1)
            projected = self.qkv_net(self.layer_norm(context) if self.pre_lnorm else context)
            queries, keys, values = split_heads(projected, 3 * self.n_head).chunk(3, dim=1)
            queries = queries[:, :, memory.shape[1] :]
            position_keys = split_heads(self.r_net(positions), self.n_head)
        else:
            context, queries, keys, values, position_keys = memory.attention_inputs(self, hidden, hidden, positions)

        biases = shared_biases or Biases(self.r_w_bias, self.r_r_bias)
        dropout = self.dropatt.p if self.dropatt.training else 0.0
        attended, weights = attend(queries, keys, values, position_keys, biases, mask, dropout)
        output = self.drop(self.o_net(attended))
        if residual:
            output = hidden + output if self.pre_lnorm else self.layer_norm(hidden + output)
        return output, context, weights


class TransfoXLFeedForward(nn.Module):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.pre_lnorm = config.pre_lnorm
        self.CoreNet = nn.Sequential(
            nn.Linear(config.d_model, config.d_inner),
            nn.ReLU(),
            _dropout(config),
            nn.Linear(config.d_inner, config.d_model),
            _dropout(config),
        )
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_epsilon)

    def forward(self, hidden: Tensor, residual: bool = True) -> Tensor:
        output: Tensor = self.CoreNet(self.layer_norm(hidden) if self.pre_lnorm else hidden)
        if residual:
            output = hidden + output if self.pre_lnorm else self.layer_norm(hidden + output)
        return output


class TransfoXLLayer(GradientCheckpointingLayer):
    """Attention over memory and segment (`dec_attn`), then the feed-forward network (`pos_ff`).

    A subclass may write its own `forward(hidden, *context)`. It calls `dec_attn(hidden, *context)` once, and returns
    its new states followed by the rest of what that returned. With `residual=False`, either sublayer gives its update
    alone, without the residual connection and the norm after it.

    Args:
        config: The model's.
    """

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.dec_attn = TransfoXLAttention(config)
        self.pos_ff = TransfoXLFeedForward(config)

    def forward(self, hidden: Tensor, *context: object) -> tuple[Tensor, Any, Tensor | None]:
        """Update the states of a segment.

        Args:
            hidden: [B, T, C]
            *context: The memory, the positions and the mask, for `dec_attn`.
        """
        hidden, remembered, weights = self.dec_attn(hidden, *context)
        return self.pos_ff(hidden), remembered, weights


class TransfoXLModel(TransfoXLPreTrainedModel):
    """Transformer-XL without a head.

    Args:
        config: A `TransfoXLConfig`.
    """

    n_token, d_model, d_embed, n_layer, n_head, d_head = config_fields(6)
    mem_len, clamp_len, same_length, attn_type = config_fields(4)

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config)
        self.word_emb: nn.Module = AdaptiveEmbedding(config)
        self.layers = nn.ModuleList(TransfoXLLayer(config) for _ in range(config.n_layer))
        self.pos_emb = StoredFrequencies(config.d_model)
        self.drop = _dropout(config, config.outer_dropout)
        if not config.untie_r:
            self.r_w_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))
            self.r_r_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))
            # Pickled checkpoints repeat the shared biases in every layer.
            self._keys_to_ignore_on_load_unexpected = [r"dec_attn\.r_[wr]_bias"]
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.word_emb

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.word_emb = value

    @honours_return_dict
    def forward(
        self,
        input_ids: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        head_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        resets: Tensor | None = None,
        position_ids: None = None,
        num_items_in_batch: object = None,
        detach_mems: bool = True,
        clamp_len: int | None = None,
        same_length: bool | None = None,
    ) -> BaseOutput:
        """Read one segment. The heads take the same arguments.

        Args:
            input_ids: [B, T]
            mems: The `mems` that the previous segment returned, or a list of [M, B, C] tensors.
            head_mask: [H] or [layers, H], a factor for each head's output.
            inputs_embeds: [B, T, C] in place of `input_ids`.
            output_attentions: Return each layer's weights [B, H, T, M + T], which uses naive attention.
            output_hidden_states: Return each layer's input, and the last one's output.
            return_dict: False returns a tuple.
            attention_mask: [B, T], 0 at padding. Padding is neither seen, remembered nor counted as distance.
            use_cache: False returns no `mems`.
            mem_len: Overrides the config for this call. -1 keeps everything.
            resets: [B, T], true where a row starts again: nothing earlier is seen, now or through the next `mems`.
            position_ids: Only None, since positions are relative.
            num_items_in_batch: Not used. Trainer passes it to a wrapper, which may pass on all that it gets.
            detach_mems: False keeps the returned `mems` in the autograd graph, so that later segments train this one.
            clamp_len, same_length: Override the config for this call.
        """
        config = self.config
        if position_ids is not None:
            raise ValueError("This model has no use for position_ids, since its positions are relative. Leave it out.")
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        mem_len = config.mem_len if mem_len is None else mem_len
        clamp_len = config.clamp_len if clamp_len is None else clamp_len
        same_length = config.same_length if same_length is None else same_length
        kept_len = 0 if use_cache is False else None if mem_len < 0 else mem_len

        ids = None if input_ids is None else HostCopy(input_ids)
        hidden, depth = self.drop(self._embed(input_ids, inputs_embeds)), len(self.layers)
        memory, memory_padding = as_memory(mems, depth, hidden)
        if memory is None and config.zero_init_mems and mem_len > 0:
            zeros = hidden.new_zeros(1, batch, config.d_model).expand(mem_len, -1, -1)
            memory, memory_padding = Memory._private([zeros] * depth, None), (mem_len, None, None)
        needs_plain_layers = output_attentions or output_hidden_states or head_mask is not None
        fast_path = choose_fast_path(self, self.layers, self.drop, [hidden], memory, kept_len, needs_plain_layers)

        reset_flags = None if resets is None else check_resets(resets, hidden)
        mask = Mask.of_padding(hidden, padding_mask(attention_mask, None, batch, length), *memory_padding)
        mask = self._causal_mask(mask, reset_flags, mem_len, clamp_len, same_length)
        if ids is not None:
            check_ids("input_ids", ids, config.vocab_size, f"the vocabulary has {config.vocab_size} tokens")
        recurrence = Recurrence(memory, hidden, depth, mask, kept_len, None, detach_mems)
        attend = naive_attention if output_attentions else ATTENTION_KERNELS[config._attn_implementation]
        shared_biases = None if config.untie_r else Biases(self.r_w_bias, self.r_r_bias)
        if fast_path is not None:
            return BaseOutput(*fast_path.run(recurrence, attend, shared_biases))

        recurrence = with_kv_cache_in_generate(self, recurrence)
        positions = self.drop(encode_distances(mask.distance_range, hidden, clamp_len))
        hidden_states, attentions = [hidden] if output_hidden_states else [], []
        for index, (layer, past) in enumerate(zip(self.layers, recurrence.memories, strict=True)):
            own_attend = attend if head_mask is None else with_head_mask(attend, head_mask.expand(depth, -1)[index])
            hidden, context, weights = layer(hidden, past, positions, mask, own_attend, shared_biases)
            recurrence.keep(context)
            hidden_states += [hidden] if output_hidden_states else []
            attentions += [weights] if output_attentions else []
        last = self.drop(hidden)
        return BaseOutput(last, recurrence.next_mems(), tuple(hidden_states) or None, tuple(attentions) or None)

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is None:
            assert inputs_embeds is not None
            return mark_used(inputs_embeds, *self.word_emb.parameters())
        if has_values(input_ids):  # They are checked later. Until then, a wrong one must not crash the GPU.
            input_ids = input_ids.clamp(0, self.config.vocab_size - 1)
        embedded: Tensor = self.word_emb(input_ids)
        if self.training and self.config.word_dropout:
            return drop_words(embedded, input_ids, self.config.vocab_size, self.config.word_dropout)
        return embedded

    def _causal_mask(
        self, padding: Mask, resets: HostCopy | None, mem_len: int, clamp_len: int, same_length: bool
    ) -> Mask:
        """A position sees what lies before it: with `same_length` only a window of that, and never past a reset."""
        config = self.config
        mask = padding if padding.key_mask is None else padding.skipping_padding()
        mask = replace(mask, causal=True, clamp_len=clamp_len)
        has_window = same_length and mem_len > 0
        if has_window:
            mask = mask.within_memory_length() if config.window_follows_memory else replace(mask, window=mem_len - 1)
        if resets is None and mask.key_mask is None:
            return mask
        zero_len = max(mem_len, 0) if config.zero_init_mems else 0
        return with_resets(mask, resets, zero_len, has_window and config.window_follows_memory)
