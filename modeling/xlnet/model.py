"""XLNet (Yang, Dai et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import get_activation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.xlnet import modeling_xlnet as stock

from ..attention.masks import Mask
from ..attention.relative import Attend, Biases, encode_distances, naive_attention, split_heads
from ..attention.resets import with_resets
from ..checks import HostCopy, check_ids, check_resets, check_shape, check_tokens, has_values, padding_mask, size
from ..fast.attention import ATTENTION_KERNELS
from ..fast.dispatch import choose_fast_path, with_kv_cache_in_generate
from ..layers import mark_used
from ..memory.recurrence import Recurrence, as_memory
from ..outputs import BaseOutput, honours_return_dict
from ..pretrained import config_fields
from .config import XLNetConfig
from .pretrained import XLNetPreTrainedModel
from .projections import accept_either_form, use_linear_layers
from .targets import check_targets, positions_to_predict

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
        self.dropout = nn.Dropout(config.dropout)
        self.register_load_state_dict_pre_hook(accept_either_form)

    def projection(self, name: str, states: Tensor) -> Tensor:
        """Apply `q`, `k`, `v` or `r` to [B, T, C], or `o` to [B, T, H * D]. Under an adapter, each is a module."""
        weight = getattr(self, name)
        if not isinstance(weight, Tensor):
            return cast(Tensor, weight(states))
        return states @ (weight.flatten(1).t() if name == "o" else weight.flatten(1))

    def forward(  # type: ignore[override]
        self,
        content: Tensor,
        query: Tensor | None,
        memory: Any,
        positions: Tensor,
        mask: Mask,
        attend: Attend,
        query_mask: Mask | None,
    ) -> tuple[Tensor, Tensor | None, Any, object]:
        """Yang et al., section 2.3: both streams attend to the keys of the content stream, with the same weights.

        Args:
            content: [B, T, C] the papers' h. Its `mask` lets a position see its own token.
            query: [B, P, C] the papers' g, or None. Its `query_mask` does not.
            memory: [B, M, C] this layer's earlier inputs, or an object of the fast path that has their keys and values.
            positions: [G, R, C] the encoded distances.

        Returns both streams' new states, the context from which the next memory is cut, and any attention weights.
        """
        both = content if query is None else torch.cat([content, query], dim=1)
        if isinstance(memory, Tensor):
            context = torch.cat([memory.to(content), content], dim=1)
            queries = split_heads(self.projection("q", both), self.n_head)
            keys = split_heads(self.projection("k", context), self.n_head)
            values = split_heads(self.projection("v", context), self.n_head)
            position_keys = split_heads(self.projection("r", positions), self.n_head)
        else:
            context, queries, keys, values, position_keys = memory.attention_inputs(self, content, both, positions)

        content_bias: Tensor = self.r_w_bias
        if mask.segment_ids is None:
            content_bias = mark_used(content_bias, self.seg_embed, self.r_s_bias)
        shared = keys, values, position_keys, Biases(content_bias, self.r_r_bias, self.r_s_bias, self.seg_embed)
        dropout = self.dropout.p if self.dropout.training else 0.0
        weights: object
        if query is None or query_mask is None:
            attended, weights = attend(queries, *shared, mask, dropout)
        else:
            content_queries, query_queries = queries.split([mask.segment_len, query_mask.query_len], dim=2)
            for_content, content_weights = attend(content_queries, *shared, mask, dropout)
            for_query, query_weights = attend(query_queries, *shared, query_mask, dropout)
            attended, weights = torch.cat([for_content, for_query], dim=1), (content_weights, query_weights)
        both = self.layer_norm(both + self.dropout(self.projection("o", attended)))
        content, query = (both, None) if query is None else _split_streams(both, query)
        return content, query, context, weights


def _split_streams(both: Tensor, query: Tensor) -> tuple[Tensor, ...]:
    """The streams are joined as [B, T + P, C] where they use the same weights, so that those are read once."""
    return both.split_with_sizes([size(both, 1) - size(query, 1), size(query, 1)], dim=1)


class XLNetFeedForward(stock.XLNetFeedForward):
    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.layer_1 = nn.Linear(config.d_model, config.d_inner)
        self.layer_2 = nn.Linear(config.d_inner, config.d_model)
        # `gelu_new` is the tanh formula spelt out in eight steps. PyTorch has it in one.
        name = "gelu_pytorch_tanh" if config.ff_activation == "gelu_new" else config.ff_activation
        self.activation_function = get_activation(name)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        inner = self.dropout(self.activation_function(self.layer_1(hidden)))
        output: Tensor = self.layer_norm(hidden + self.dropout(self.layer_2(inner)))
        return output


class XLNetLayer(GradientCheckpointingLayer, stock.XLNetLayer):
    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)
        self.rel_attn = XLNetRelativeAttention(config)
        self.ff = XLNetFeedForward(config)
        LIVE_LAYERS.add(self)

    def forward(
        self, content: Tensor, query: Tensor | None, *context: object
    ) -> tuple[Tensor, Tensor | None, Any, object]:
        content, query, remembered, weights = self.rel_attn(content, query, *context)
        if query is None:
            return self.ff(content), None, remembered, weights
        content, query = _split_streams(self.ff(torch.cat([content, query], dim=1)), query)
        return content, query, remembered, weights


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
        self.dropout = nn.Dropout(config.dropout)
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
        detach_mems: bool = True,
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
            output_attentions: Return each layer's weights, or a pair for the two streams. It uses naive attention.
            output_hidden_states: Return each layer's input and the last one's output, content before query.
            return_dict: False returns a tuple.
            target_positions: [B, P] `target_mapping` as indices. -1 is unused, and T is the position after the input.
            input_q: [B, T], 1 at the positions to predict. Runs the query stream at every position.
            mem_len, reuse_len, bi_data: Override the config for this call. `mem_len=-1` keeps everything.
            resets: [B, T], true where a row starts again. It needs `attn_type="uni"`.
            head_mask, position_ids: Only None, which other libraries pass to any model.
            num_items_in_batch: Not used. Trainer passes it to a wrapper, which may pass on all that it gets.
            detach_mems: False keeps the returned `mems` in the autograd graph, so that later segments train this one.
        """
        config = self.config
        if head_mask is not None or position_ids is not None:
            name = "position_ids" if head_mask is None else "head_mask"
            raise ValueError(f"This model has no use for {name}: leave it out, or pass None.")
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        bi_data = config.bi_data if bi_data is None else bi_data
        if bi_data and batch % 2:
            raise ValueError(f"bi_data needs an even batch size, half forwards and half reversed, but it is {batch}.")

        ids, targets = None if input_ids is None else HostCopy(input_ids), None
        if target_mapping is not None or target_positions is not None:
            targets = positions_to_predict(target_mapping, target_positions, batch, length)
        targets_copy = None if targets is None else HostCopy(targets)
        content, query = self._first_states(input_ids, inputs_embeds, targets, input_q)
        memory, memory_padding = as_memory(mems, len(self.layer), content)
        kept_len = self._kept_len(use_cache if use_mems is None else use_mems, mem_len)
        streams, needs_plain_layers = [content, query], output_attentions or output_hidden_states
        fast_path = choose_fast_path(self, self.layer, self.dropout, streams, memory, kept_len, needs_plain_layers)

        reset_flags = None if resets is None else check_resets(resets, content)
        mask = Mask.of_padding(content, padding_mask(attention_mask, input_mask, batch, length), *memory_padding)
        mask = self._content_mask(mask, batch, perm_mask, token_type_ids, reset_flags)
        query_mask = None if query is None else mask.for_queries_at(targets, sees_self=False)
        if ids is not None:
            check_ids("input_ids", ids, config.vocab_size, f"the vocabulary has {config.vocab_size} tokens")
        if targets_copy is not None:
            check_targets(targets_copy, length, is_from_mapping=target_mapping is not None)
        reuse_len = config.reuse_len if reuse_len is None else reuse_len
        recurrence = Recurrence(memory, content, len(self.layer), mask, kept_len, reuse_len, detach_mems)
        attend = naive_attention if output_attentions else ATTENTION_KERNELS[config._attn_implementation]
        if fast_path is not None:
            return BaseOutput(*fast_path.run(recurrence, attend, query_mask, bi_data))

        recurrence = with_kv_cache_in_generate(self, recurrence, bi_data)
        positions = self.dropout(encode_distances(mask.distance_range, content, config.clamp_len, bi_data))
        hidden_states, attentions = [content, query] if output_hidden_states else [], []
        for layer, past in zip(self.layer, recurrence.memories, strict=True):
            content, query, context, weights = layer(content, query, past, positions, mask, attend, query_mask)
            recurrence.keep(context)
            hidden_states += [content, query] if output_hidden_states else []
            attentions += [weights] if output_attentions else []
        last = self.dropout(content if query is None else query)
        all_states: Any = hidden_states[::2] if query is None else hidden_states
        return BaseOutput(last, recurrence.next_mems(), tuple(all_states) or None, tuple(attentions) or None)

    def _first_states(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, targets: Tensor | None, input_q: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The content stream starts from the tokens. The query stream knows where they are, but not what."""
        if input_ids is not None:
            if has_values(input_ids):  # They are checked later. Until then, a wrong one must not crash the GPU.
                input_ids = input_ids.clamp(0, self.config.vocab_size - 1)
            content = self.word_embedding(input_ids)
        else:
            assert inputs_embeds is not None
            content = mark_used(inputs_embeds, *self.word_embedding.parameters())
        query = None
        if targets is not None:
            query = self.mask_emb.to(content).expand(*targets.shape, -1)
        elif input_q is not None:
            is_blank = check_shape("input_q", input_q, *content.shape[:2]).to(content.device, torch.bool)
            query = torch.where(is_blank[..., None], self.mask_emb.to(content), content)
        else:
            content = mark_used(content, self.mask_emb)
        return self.dropout(content), None if query is None else self.dropout(query)

    def _content_mask(
        self,
        mask: Mask,
        batch: int,
        perm_mask: Tensor | None,
        token_type_ids: Tensor | None,
        resets: HostCopy | None,
    ) -> Mask:
        """Add the direction, the factorization order (section 2.3) and the segments (2.5) to the padding's `mask`."""
        config, length = self.config, mask.segment_len
        mask = replace(mask, clamp_len=config.clamp_len)
        # In a row without memory, padding counts as distance, as it does in the authors' code.
        if mask.key_mask is not None and (resets is not None or mask.memory_len):
            mask = mask.skipping_padding(only_after_memory=resets is None)
        if config.attn_type == "uni":
            mask = replace(mask.within_memory_length() if config.same_length else mask, causal=True)
            mask = with_resets(mask, resets, 0, config.same_length)
        elif resets is not None:
            raise ValueError('resets needs a model that reads from left to right, but attn_type is "bi", not "uni".')
        if perm_mask is not None:
            if perm_mask.dim() == 3 and perm_mask.shape[0] == 1:
                perm_mask = perm_mask.expand(batch, -1, -1)
            check_shape("perm_mask", perm_mask, batch, length, length)
            mask = replace(mask, perm_mask=perm_mask.to(mask.device, torch.bool))
        if token_type_ids is not None:
            check_shape("token_type_ids", token_type_ids, batch, length)
            segment_ids = token_type_ids.to(mask.device)
            mask = replace(
                mask, segment_ids=F.pad(segment_ids, (mask.memory_len, 0)) if mask.memory_len else segment_ids
            )
        return mask

    def _kept_len(self, use_mems: bool | None, mem_len: int | None) -> int | None:
        """How many positions to remember. None is all."""
        if use_mems is None:
            use_mems = self.config.use_mems_train if self.training else self.config.use_mems_eval
        if not use_mems:
            return 0
        return self.config.mem_len if mem_len is None else None if mem_len < 0 else mem_len
