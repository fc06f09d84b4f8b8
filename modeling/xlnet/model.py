"""XLNet (Yang, Dai et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers.activations import get_activation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.xlnet import modeling_xlnet as stock

from ..attention.cores import Attend, attention_core
from ..attention.masks import Mask
from ..attention.positions import Positions
from ..attention.resets import with_resets
from ..attention.rows import only_for, rows_to_update, split_heads
from ..checks import as_memory, check_resets, check_shape, check_tokens, check_unset, padding_mask
from ..layers import drop_probability, mark_used
from ..memory import Memory
from ..memory.layer import LayerMemory
from ..memory.recurrence import Recurrence, mask_after
from ..outputs import BaseOutput, honours_return_dict
from ..padding import take_positions
from ..pretrained import config_fields
from ..processor import Dropout, linear, project
from .config import XLNetConfig
from .pretrained import XLNetPreTrainedModel
from .projections import accept_either_form, to_linear, use_linear_layers
from .streams import StreamMasks, attend_streams, join_streams, positions_to_predict, split_streams

LIVE_LAYERS: WeakSet["XLNetLayer"] = WeakSet()
"""For translating the optimizer states of earlier formats, which know parameters only by their position."""


class XLNetRelativeAttention(stock.XLNetRelativeAttention):
    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)  # transformers' constructor refuses a free `d_head`.
        self.d_model, self.n_head, self.d_head = config.d_model, config.n_head, config.d_head or 0
        self.scale, heads = self.d_head**-0.5, (self.n_head, self.d_head)
        self.q, self.k, self.v, self.o, self.r = (nn.Parameter(torch.empty(self.d_model, *heads)) for _ in range(5))
        self.r_r_bias, self.r_s_bias, self.r_w_bias = (nn.Parameter(torch.empty(heads)) for _ in range(3))
        self.seg_embed = nn.Parameter(torch.empty(2, *heads))
        if getattr(config, "quantization_config", None) and getattr(config, "quantizes_attention", True):
            use_linear_layers(self)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.dropout)
        self.register_load_state_dict_pre_hook(accept_either_form)

    def project(self, name: str, states: Tensor) -> Tensor:
        """Apply the projection `q`, `k`, `v`, `r` or `o` to [B, T, C], or for `o` to [B, T, H * D]."""
        projection = getattr(self, name)
        return linear(states, to_linear(name, projection)) if isinstance(projection, Tensor) else projection(states)

    def forward(  # type: ignore[override]
        self,
        content: Tensor,
        query: Tensor | None,
        mems: LayerMemory,
        positions: Positions,
        masks: StreamMasks,
        attend: Attend,
    ) -> tuple[Tensor, Tensor | None, LayerMemory, object]:
        """Yang et al., section 2.3: the content stream [B, T, C] and the query stream [B, P, C] both attend to the
        content stream's keys, through the same weights.

        Returns both streams' new states, the memory extended by `content`, and any attention weights.
        """
        masks = masks.on(content.device)
        mask = masks.content
        mems = mems.projected(self._keys_and_values, partial(self.project, "r"), self, positions, mask, self.n_head)
        keys, values = (split_heads(rows, self.n_head, mask) for rows in self._keys_and_values(content))
        mems = mems.extended(content, keys, values, mask)

        content_bias: Tensor = self.r_w_bias
        if mask.segments is None:
            content_bias = mark_used(content_bias, self.seg_embed, self.r_s_bias)
        all_keys = mems.with_biases(content_bias, self.r_r_bias, self.seg_embed, self.r_s_bias)
        both = join_streams(rows_to_update(content, mask), query)
        queries = split_heads(self.project("q", both), self.n_head, mask)
        attended, weights = attend_streams(attend, queries, all_keys, masks, drop_probability(self.dropout))
        content, query = split_streams(self.layer_norm(both + self.dropout(self.project("o", attended))), query)
        return content, query, mems, weights

    def _keys_and_values(self, states: Tensor) -> tuple[Tensor, ...]:
        states = states.contiguous()
        return self.project("k", states), self.project("v", states)


class XLNetFeedForward(stock.XLNetFeedForward):
    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.layer_1 = nn.Linear(config.d_model, config.d_inner)
        self.layer_2 = nn.Linear(config.d_inner, config.d_model)
        # `gelu_new` is the tanh formula spelt out in eight steps. PyTorch has it in one.
        name = "gelu_pytorch_tanh" if config.ff_activation == "gelu_new" else config.ff_activation
        self.activation_function = get_activation(name)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        inner = self.dropout(self.activation_function(project(self.layer_1, hidden)))
        output: Tensor = self.layer_norm(hidden + self.dropout(project(self.layer_2, inner)))
        return output


class XLNetLayer(GradientCheckpointingLayer, stock.XLNetLayer):
    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)
        self.rel_attn = XLNetRelativeAttention(config)
        self.ff = XLNetFeedForward(config)
        LIVE_LAYERS.add(self)

    def forward(
        self, content: Tensor, query: Tensor | None, *context: object
    ) -> tuple[Tensor, Tensor | None, LayerMemory, object]:
        content, query, mems, weights = self.rel_attn(content, query, *context)
        content, query = split_streams(self.ff(join_streams(content, query)), query)
        return content, query, mems, weights


class XLNetModel(XLNetPreTrainedModel, stock.XLNetModel):
    """XLNet without a head.

    Args:
        config: An `XLNetConfig`.
    """

    d_model, n_layer, attn_type, bi_data = config_fields(4)
    mem_len, reuse_len, clamp_len, same_length = config_fields(4)

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.word_embedding: Any = nn.Embedding(config.vocab_size, config.d_model)
        self.mask_emb = nn.Parameter(torch.empty(1, 1, config.d_model))
        self.layer = nn.ModuleList(XLNetLayer(config) for _ in range(config.n_layer))
        self.dropout = Dropout(config.dropout)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return cast(nn.Module, self.word_embedding)

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.word_embedding = value

    @honours_return_dict
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        perm_mask: Tensor | None = None,
        target_mapping: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_mems: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        target_positions: Tensor | None = None,
        input_q: Tensor | None = None,
        mem_len: int | None = None,
        reuse_len: int | None = None,
        bi_data: bool | None = None,
        resets: Tensor | None = None,
        head_mask: None = None,
        position_ids: None = None,
        num_items_in_batch: object = None,
        _pooled: Tensor | None = None,
    ) -> BaseOutput:
        """Read one segment. With targets, the output is the query stream. The heads take the same arguments.

        Args:
            input_ids: [B, T]
            attention_mask: [B, T], 0 at padding.
            mems: The `mems` that the previous segment returned, or a list of [M, B, C] tensors.
            perm_mask: [B, T, T], 1 where position i may not see position j. The content stream always sees itself.
            target_mapping: [B, P, T] a one-hot row for each position to predict, or zeros for an unused slot.
            token_type_ids: [B, T] segment ids. Only equality matters, and the memory is segment 0.
            input_mask: [B, T], 1 at padding, in place of `attention_mask`.
            inputs_embeds: [B, T, C] in place of `input_ids`.
            use_mems, use_cache: Whether to return `mems`; by default as the config says.
            output_attentions: Return each layer's weights, or a pair for the two streams. It takes the naive core.
            output_hidden_states: Return each layer's input and the last one's output, content before query.
            return_dict: False returns a tuple.
            target_positions: [B, P] `target_mapping` as indices. -1 is unused, and T is the position after the input.
            input_q: [B, T], 1 at the positions to predict. Runs the query stream at every position.
            mem_len, reuse_len, bi_data: Override the config for this call. `mem_len=-1` keeps everything.
            resets: [B, T], true where a row starts afresh. It needs `attn_type="uni"`.
            head_mask, position_ids: Only None, which other libraries pass to any model.
            num_items_in_batch: Not used. Trainer passes it to a wrapper, which may pass on all that it gets.
            _pooled: [B] the one position of each row that a head will read. The output then has only that.
        """
        config = self.config
        check_unset(head_mask=head_mask, position_ids=position_ids)
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        bi_data = config.bi_data if bi_data is None else bi_data
        if bi_data and batch % 2:
            raise ValueError(f"bi_data needs an even batch size, half forwards and half reversed, but it is {batch}.")

        real = padding_mask(attention_mask, input_mask, batch, length)
        targets = positions_to_predict(target_mapping, target_positions, batch, length)
        content, query = self._first_states(input_ids, inputs_embeds, targets, input_q)
        mems = as_memory(mems, len(self.layer), content)
        mask = self._mask(content, mems, real, perm_mask, token_type_ids, resets)
        kept_len = self._kept_len(use_cache if use_mems is None else use_mems, mem_len)
        may_cache = not self.training and (_pooled is None or mems is not None)
        reuse_len = config.reuse_len if reuse_len is None else reuse_len
        recurrence = Recurrence(mems, content, mask, kept_len, reuse_len, may_cache)
        positions = Positions.of(mask, content, config.clamp_len, self.dropout, recurrence.caches, bi_data)
        attend = attention_core(config, output_attentions)

        depth, only_output = len(self.layer), not (output_attentions or output_hidden_states)
        masks = [StreamMasks(mask)] * depth
        if query is not None:
            both = StreamMasks.of(mask, targets, hides_nothing=only_output and real is None and perm_mask is None)
            masks = [both] * (depth - 1) + [both.only_query() if only_output else both]
        elif _pooled is not None and only_output:
            content, by_layer = only_for(_pooled, content, mask, depth)
            masks, _pooled = list(map(StreamMasks, by_layer)), None
        hidden_states, attentions = [content, query] if output_hidden_states else [], []
        for index, layer in enumerate(self.layer):
            content, query, extended, weights = layer(
                content, query, recurrence.memory(index), positions, masks[index], attend
            )
            recurrence.keep(extended)
            hidden_states += [content, query] if output_hidden_states else []
            attentions += [weights] if output_attentions else []

        if query is None and _pooled is not None:
            content = take_positions(content, _pooled[:, None])
        last = self.dropout(content if query is None else query)
        streams = tuple(states for states in hidden_states if states is not None)
        return BaseOutput(last, recurrence.next_mems(), streams or None, tuple(attentions) or None)

    def _first_states(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, targets: Tensor | None, input_q: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The content stream starts from the tokens. The query stream knows where they are, but not what."""
        if inputs_embeds is None:
            content = self.word_embedding(input_ids)
        else:
            content = mark_used(inputs_embeds, *self.word_embedding.parameters())
        query = None
        if targets is not None:
            query = self.mask_emb.to(content).expand(*targets.shape, -1)
        elif input_q is not None:
            is_blank = check_shape("input_q", input_q, *content.shape[:2]).to(content.device, torch.bool)
            query = torch.where(is_blank[..., None], self.mask_emb.to(content), content)
        else:
            content = mark_used(content, self.mask_emb)
        return split_streams(self.dropout(join_streams(content, query)), query)

    def _mask(
        self,
        content: Tensor,
        mems: Memory | None,
        real: Tensor | None,
        perm_mask: Tensor | None,
        token_type_ids: Tensor | None,
        resets: Tensor | None,
    ) -> Mask:
        """The content stream's: its direction, the factorization order (section 2.3) and the segments (2.5)."""
        config, mask = self.config, mask_after(mems, content, real)
        batch, length = content.shape[0], mask.segment_len
        # Within a lone segment, masked positions keep their distance, as they do in the authors' code.
        if resets is not None:
            mask = mask.skipping_padding()
        elif mask.key_mask is not None and mask.memory_len:
            mask = mask.skipping_padding(rows=mask.key_mask[:, : mask.memory_len].any(dim=1))
        if config.attn_type == "uni":
            mask = replace(mask.within_memory_length() if config.same_length else mask, causal=True)
            mask = with_resets(mask, check_resets(resets, content), 0, config.same_length)
        elif resets is not None:
            raise ValueError('resets needs a model that reads from left to right, but attn_type is "bi", not "uni".')
        if perm_mask is not None:
            if perm_mask.dim() == 3 and perm_mask.shape[0] == 1:
                perm_mask = perm_mask.expand(batch, -1, -1)
            check_shape("perm_mask", perm_mask, batch, length, length)
            mask = replace(mask, perm_mask=perm_mask.to(mask.device, torch.bool))
        if token_type_ids is not None:
            check_shape("token_type_ids", token_type_ids, batch, length)
            mask = replace(mask, segments=nn.functional.pad(token_type_ids.to(mask.device), (mask.memory_len, 0)))
        return mask

    def _kept_len(self, use_mems: bool | None, mem_len: int | None) -> int | None:
        """How many positions to remember. None is all."""
        if use_mems is None:
            use_mems = self.config.use_mems_train if self.training else self.config.use_mems_eval
        if not use_mems:
            return 0
        return self.config.mem_len if mem_len is None else None if mem_len < 0 else mem_len
