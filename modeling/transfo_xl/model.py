"""Transformer-XL (Dai, Yang et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..attention.cores import Attend, attention_core, with_head_mask
from ..attention.masks import Mask
from ..attention.positions import Positions
from ..attention.resets import with_resets
from ..attention.rows import merge_heads, only_for, rows_to_update, split_heads
from ..checks import as_memory, check_resets, check_tokens, check_unset, padding_mask
from ..layers import VariationalDropout, drop_probability, drop_words, mark_used
from ..memory import Memory
from ..memory.layer import LayerMemory
from ..memory.recurrence import Recurrence, mask_after
from ..outputs import BaseOutput, honours_return_dict
from ..padding import take_positions
from ..pretrained import config_fields
from ..processor import Dropout, project
from .adaptive import AdaptiveEmbedding
from .config import TransfoXLConfig
from .pretrained import StoredFrequencies, TransfoXLPreTrainedModel


def _dropout(config: TransfoXLConfig, probability: float | None = None) -> nn.Dropout:
    kind = VariationalDropout if config.variational_dropout else Dropout
    return kind(config.dropout if probability is None else probability)


class TransfoXLAttention(nn.Module):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.n_head, self.width, self.pre_lnorm = config.n_head, config.n_head * config.d_head, config.pre_lnorm
        self.qkv_net = nn.Linear(config.d_model, 3 * self.width, bias=False)
        self.r_net = nn.Linear(config.d_model, self.width, bias=False)
        self.o_net = nn.Linear(self.width, config.d_model, bias=False)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_epsilon)
        self.drop = _dropout(config)
        self.dropatt = Dropout(config.dropatt)
        if config.untie_r:
            self.r_w_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))
            self.r_r_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))

    def forward(
        self,
        hidden: Tensor,
        mems: LayerMemory,
        positions: Positions,
        mask: Mask,
        attend: Attend,
        shared_biases: tuple[Tensor, Tensor] | None,
        residual: bool = True,
    ) -> tuple[Tensor, LayerMemory, Tensor | None]:
        """Dai et al., section 3.3: queries come from the segment [B, T, C], keys and values from memory and segment.

        Returns the new states, the memory extended by `hidden`, and any attention weights.
        """
        mask = mask.on(hidden.device)
        mems = mems.projected(self._keys_and_values, partial(project, self.r_net), self, positions, mask, self.n_head)
        queries, keys, values = project(self.qkv_net, self._pre_norm(hidden)).chunk(3, dim=-1)
        mems = mems.extended(hidden, split_heads(keys, self.n_head, mask), split_heads(values, self.n_head, mask), mask)

        queries = split_heads(rows_to_update(queries, mask), self.n_head, mask)
        content_bias, position_bias = shared_biases or (self.r_w_bias, self.r_r_bias)
        heads, weights = attend(
            queries, mems.with_biases(content_bias, position_bias), mask, drop_probability(self.dropatt)
        )
        update = self.drop(project(self.o_net, merge_heads(heads, mask)))
        if not residual:
            return update, mems, weights
        hidden = rows_to_update(hidden, mask) + update
        return hidden if self.pre_lnorm else self.layer_norm(hidden), mems, weights

    def _keys_and_values(self, states: Tensor) -> tuple[Tensor, ...]:
        return project(self.qkv_net, self._pre_norm(states), slice(self.width, None)).chunk(2, dim=-1)

    def _pre_norm(self, hidden: Tensor) -> Tensor:
        normalised: Tensor = self.layer_norm(hidden) if self.pre_lnorm else hidden
        return normalised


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
        widen, activation, inner_dropout, narrow, dropout = self.CoreNet
        inner = activation(project(widen, self.layer_norm(hidden) if self.pre_lnorm else hidden))
        output: Tensor = dropout(project(narrow, inner_dropout(inner)))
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

    def forward(self, hidden: Tensor, *context: object) -> tuple[Tensor, LayerMemory, Tensor | None]:
        """Update the states of a segment.

        Args:
            hidden: [B, T, C]
            *context: The memory, the positions and the mask, for `dec_attn`.
        """
        hidden, mems, weights = self.dec_attn(hidden, *context)
        return self.pos_ff(hidden), mems, weights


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
        _pooled: Tensor | None = None,
    ) -> BaseOutput:
        """Read one segment. The heads take the same arguments.

        Args:
            input_ids: [B, T]
            mems: The `mems` that the previous segment returned, or a list of [M, B, C] tensors.
            head_mask: [H] or [layers, H], a factor for each head's output.
            inputs_embeds: [B, T, C] in place of `input_ids`.
            output_attentions: Return each layer's weights [B, H, T, M + T], which takes the naive core.
            output_hidden_states: Return each layer's input, and the last one's output.
            return_dict: False returns a tuple.
            attention_mask: [B, T], 0 at padding. Padding is neither seen, remembered nor counted as distance.
            use_cache: False returns no `mems`.
            mem_len: Overrides the config for this call. -1 keeps everything.
            resets: [B, T], true where a row starts afresh: nothing before is seen, now or through the next `mems`.
            position_ids: Only None, since positions are relative.
            num_items_in_batch: Not used. Trainer passes it to a wrapper, which may pass on all that it gets.
            _pooled: [B] the one position of each row that a head will read. The output then has only that.
        """
        config = self.config
        check_unset(position_ids=position_ids)
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        mem_len = config.mem_len if mem_len is None else mem_len

        hidden = self.drop(self._embed(input_ids, inputs_embeds))
        may_cache = not self.training and (_pooled is None or mems is not None)
        mems = as_memory(mems, len(self.layers), hidden) or self._first_memory(hidden, mem_len)
        mask = self._mask(hidden, mems, padding_mask(attention_mask, None, batch, length), resets, mem_len)
        kept_len = 0 if use_cache is False else None if mem_len < 0 else mem_len
        recurrence = Recurrence(mems, hidden, mask, kept_len, None, may_cache)
        positions = Positions.of(mask, hidden, config.clamp_len, self.drop, recurrence.caches)
        core = attention_core(config, output_attentions)
        shared_biases = None if config.untie_r else (self.r_w_bias, self.r_r_bias)

        masks = [mask] * len(self.layers)
        if _pooled is not None and not (output_attentions or output_hidden_states) and self._may_skip_rows():
            (hidden, masks), _pooled = only_for(_pooled, hidden, mask, len(self.layers)), None
        hidden_states, attentions = [hidden] if output_hidden_states else [], []
        for depth, layer in enumerate(self.layers):
            attend = core if head_mask is None else with_head_mask(core, head_mask.expand(len(masks), -1)[depth])
            hidden, extended, weights = layer(
                hidden, recurrence.memory(depth), positions, masks[depth], attend, shared_biases
            )
            recurrence.keep(extended)
            hidden_states += [hidden] if output_hidden_states else []
            attentions += [weights] if output_attentions else []

        last = self.drop(hidden if _pooled is None else take_positions(hidden, _pooled[:, None]))
        return BaseOutput(last, recurrence.next_mems(), tuple(hidden_states) or None, tuple(attentions) or None)

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is None:
            assert inputs_embeds is not None
            return mark_used(inputs_embeds, *self.word_emb.parameters())
        embedded: Tensor = self.word_emb(input_ids)
        if self.training and self.config.word_dropout:
            return drop_words(embedded, input_ids, self.config.vocab_size, self.config.word_dropout)
        return embedded

    def _first_memory(self, hidden: Tensor, mem_len: int) -> Memory | None:
        if not self.config.zero_init_mems or mem_len <= 0:
            return None
        return Memory(
            [hidden.new_zeros(1, hidden.shape[0], hidden.shape[2]).expand(mem_len, -1, -1)] * len(self.layers)
        )

    def _mask(
        self, hidden: Tensor, mems: Memory | None, real: Tensor | None, resets: Tensor | None, mem_len: int
    ) -> Mask:
        """A position sees what lies before it: with `same_length` a window of that, and never past a reset."""
        config = self.config
        mask = replace(mask_after(mems, hidden, real).skipping_padding(), causal=True)
        windowed = config.same_length and mem_len > 0
        if windowed:
            mask = mask.within_memory_length() if config.window_follows_memory else replace(mask, reach=mem_len - 1)
        zero_len = max(mem_len, 0) if config.zero_init_mems else 0
        return with_resets(mask, check_resets(resets, hidden), zero_len, windowed and config.window_follows_memory)

    def _may_skip_rows(self) -> bool:
        """A user's own layer, and variational dropout, need whole rows."""
        is_plain = all(type(layer).forward is TransfoXLLayer.forward for layer in self.layers)
        return is_plain and not self.config.variational_dropout
