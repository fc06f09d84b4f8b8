"""Transformer-XL (Dai, Yang et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..attention.masks import Mask, with_resets
from ..attention.relative import Biases
from ..attention.segment import Segment
from ..checks import HostCopy, check_ids, check_resets, check_tokens, padding_mask
from ..config import check_mem_len
from ..fast.cpu_ops import last_outputs
from ..fast.plan import Hints, Plan
from ..layers import Layer, LayerParts, VariationalDropout, embed
from ..long_rows import Inputs, Rows, read_own_rows, segment_len_for
from ..memory.mems import Contents, contents_of
from ..memory.recurrence import LayerMemory
from ..outputs import BaseOutput, honours_return_dict
from ..pretrained import RecurrentBaseModel, config_fields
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
        self, hidden: Tensor, memory: LayerMemory, segment: Segment, residual: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Dai et al., section 3.3: queries come from the segment, and keys and values from the memory and the segment.

        Returns the new states [B, T, C], the context from which the next memory is cut, and any attention weights.
        """
        context = memory.context(hidden)  # The paper's [SG(m), h].
        queries, keys, values = self.project(hidden, context)
        by_key = memory.all_keys(self, hidden, keys, values, segment)
        biases, dropout = segment.shared_biases or self.biases(), self.dropatt.p if self.dropatt.training else 0.0
        attended, weights = segment.attend(segment.updated(queries), by_key, biases, segment.mask, dropout)
        output = self.drop(self.o_net(attended))
        if residual:
            output = segment.updated(hidden) + output
            output = output if self.pre_lnorm else self.layer_norm(output)
        return output, context, weights

    def project(self, hidden: Tensor, context: Tensor) -> Sequence[Tensor]:
        """The queries of `hidden`, which is the end of `context`, and the keys and values of all of that."""
        queries, keys, values = self.qkv_net(self.layer_norm(context) if self.pre_lnorm else context).chunk(3, dim=-1)
        return queries[:, context.shape[1] - hidden.shape[1] :], keys, values

    def keys_and_values(self, states: Tensor) -> Sequence[Tensor]:
        return last_outputs(self.qkv_net, self.layer_norm(states) if self.pre_lnorm else states, 3, 2)

    def position_keys(self, encodings: Tensor) -> Tensor:
        return cast(Tensor, self.r_net(encodings))

    def output(self, attended: Tensor) -> Tensor:
        return cast(Tensor, self.o_net(attended))

    def biases(self) -> Biases:
        return Biases(self.r_w_bias, self.r_r_bias)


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


class TransfoXLLayer(Layer):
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

    def forward(self, hidden: Tensor, memory: LayerMemory, segment: Segment) -> tuple[Tensor, Tensor, Tensor | None]:
        """Update the states of a segment.

        Args:
            hidden: [B, T, C]
            memory: This layer's earlier inputs.
            segment: The mask and the encoded distances.
        """
        hidden, context, weights = self.dec_attn(hidden, memory, segment)
        return self.pos_ff(hidden), context, weights

    def parts(self) -> LayerParts:
        attention, net = self.dec_attn, list(getattr(self.pos_ff, "CoreNet", ()))
        is_usual = len(net) == 5 and type(net[2]) is type(net[4]) is type(attention.drop)
        dense = (net[0], net[1], net[3]) if is_usual and self.pos_ff.pre_lnorm == attention.pre_lnorm else ()
        projections = {"qkv": attention.qkv_net, "r": attention.r_net, "o": attention.o_net}
        return LayerParts(attention, projections, self.pos_ff, dense, attention.pre_lnorm)


class TransfoXLModel(TransfoXLPreTrainedModel, RecurrentBaseModel):
    """Transformer-XL without a head.

    Args:
        config: A `TransfoXLConfig`.
    """

    n_token, d_model, d_embed, n_layer, n_head, d_head = config_fields(6)
    mem_len, clamp_len, same_length, attn_type = config_fields(4)

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config)
        self.word_emb: Any = AdaptiveEmbedding(config)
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
        return cast(nn.Module, self.word_emb)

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
        segment_len: int | None = None,
        hints: Hints | None = None,
    ) -> BaseOutput:
        """Read one segment, or a longer input in segments. The heads take the same arguments.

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
            segment_len: Overrides the config for this call. -1 reads the input in one piece.
            hints: What a head or `generate` passes to save work. Leave it out.
        """
        config, hints = self.config, hints or Hints()
        if position_ids is not None:
            raise ValueError("This model has no use for position_ids, since its positions are relative. Leave it out.")
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        if segment_len != -1 and (segment_len is not None or config.segment_len):
            rows = Rows(input_ids, inputs_embeds, attention_mask, resets=resets)
            inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems)
            inputs = inputs._replace(head_mask=head_mask, clamp_len=clamp_len, same_length=same_length)
            if segment_len := segment_len_for(self, rows, segment_len):
                return read_own_rows(self, TransfoXLModel.forward, inputs, segment_len)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        mem_len = config.mem_len if mem_len is None else check_mem_len(config, mem_len)
        clamp_len = config.clamp_len if clamp_len is None else clamp_len
        same_length = config.same_length if same_length is None else same_length
        kept_len = 0 if use_cache is False else None if mem_len < 0 else mem_len

        # 1. The first states, and the memory.
        hidden, ids = embed(self.word_emb, input_ids, inputs_embeds, None if hints.is_generated else hints.transfer)
        if self.training and config.word_dropout and input_ids is not None:
            hidden = self._drop_words(hidden, input_ids)
        hidden = self.drop(hidden)
        past = contents_of(mems, hidden, len(self.layers))
        if not past.states and config.zero_init_mems and mem_len > 0:
            zeros = hidden.new_zeros(1, batch, config.d_model).expand(mem_len, -1, -1)
            past = Contents([zeros] * len(self.layers), mem_len)
        shows_layers = output_attentions or output_hidden_states or head_mask is not None
        shared_biases = None if config.untie_r else Biases(self.r_w_bias, self.r_r_bias)
        plan = Plan(self, self.layers, self.drop, [hidden], past, kept_len, hints, shows_layers, shared_biases)

        # 2. Who sees whom. The values that need a check reach the host here, all at once.
        reset_flags = None if resets is None else HostCopy(check_resets(resets, hidden), hints.transfer)
        is_token = padding_mask(attention_mask, None, batch, length)
        mask = Mask.of_padding(hidden, is_token, past.length, past.mask, past.host_mask, hints.transfer)
        mask = self._causal_mask(mask, reset_flags, mem_len, clamp_len, same_length)
        if ids is not None:
            check_ids("input_ids", ids, self.word_emb.num_embeddings, "the vocabulary has {} tokens")
        segment, recurrence = plan.prepare(Segment(mask, shared_biases=shared_biases), detach_mems, output_attentions)
        if (decoded := plan.decode(segment, recurrence)) is not None:  # One token, from a KV cache.
            return BaseOutput(decoded, recurrence.next_mems())

        # 3. The layers. What each one is given becomes its next memory.
        hidden, hidden_states, attentions = segment.pack(hidden), [hidden] if output_hidden_states else [], []
        for index, (layer, memory, own_segment) in enumerate(plan.steps(segment)):
            if head_mask is not None:
                own_segment = replace(own_segment, head_factors=head_mask.expand(len(self.layers), -1)[index])
            hidden, context, weights = layer(hidden, memory, own_segment)
            recurrence.keep(memory, context, own_segment)
            hidden_states += [hidden] if output_hidden_states else []
            attentions += [weights] if output_attentions else []
        # If the last layer computed only the position that a head reads, that state stands at all of them.
        last, mems = self.drop(hidden).expand(-1, length, -1), recurrence.next_mems(past.is_from_list)
        return BaseOutput(last, mems, tuple(hidden_states) or None, tuple(attentions) or None)

    def _drop_words(self, embedded: Tensor, input_ids: Tensor) -> Tensor:
        """Drop each word of the vocabulary wherever it occurs in [B, T, C] (Merity et al., 2017, section 4.3)."""
        count = getattr(self.word_emb, "num_embeddings", self.config.vocab_size)
        is_kept = F.dropout(embedded.new_ones(count, 1), self.config.word_dropout)
        return embedded * is_kept[input_ids.clamp(0, count - 1).to(embedded.device)]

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
