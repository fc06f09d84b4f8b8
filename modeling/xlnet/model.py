"""XLNet (Yang, Dai et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import get_activation
from transformers.models.xlnet import modeling_xlnet as stock

from ..attention.masks import Mask, with_resets
from ..attention.relative import Biases
from ..attention.segment import Segment
from ..checks import (
    HostCopy,
    check_ids,
    check_resets,
    check_shape,
    check_targets,
    check_tokens,
    padding_mask,
    positions_to_predict,
)
from ..config import check_mem_len
from ..fast.plan import Hints, Plan
from ..layers import Layer, LayerParts, embed, mark_used
from ..long_rows import Inputs, Rows, read_own_rows, segment_len_for
from ..memory.mems import contents_of
from ..memory.recurrence import LayerMemory
from ..outputs import BaseOutput, honours_return_dict
from ..pretrained import RecurrentBaseModel, config_fields
from .config import XLNetConfig
from .pretrained import XLNetPreTrainedModel
from .projections import PROJECTIONS, accept_either_form, to_linear, use_linear_layers

LIVE_LAYERS: WeakSet["XLNetLayer"] = WeakSet()
"""For translating the optimizer states of earlier formats, which know parameters only by their position."""


class XLNetRelativeAttention(stock.XLNetRelativeAttention):
    matmul = staticmethod(F.linear)  # A stand-in may have a faster one.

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

    def forward(  # type: ignore[override]
        self, content: Tensor, query: Tensor | None, memory: LayerMemory, segment: Segment
    ) -> tuple[Tensor, Tensor | None, Tensor, object]:
        """Yang et al., section 2.3: both streams attend to the keys of the content stream, with the same weights.

        Args:
            content: [B, T, C] the papers' h. The segment's `mask` lets a position see its own token.
            query: [B, P, C] the papers' g, or None. The segment's `query_mask` does not.

        Returns both streams' new states, the context from which the next memory is cut, and any attention weights.
        """
        context, updated = memory.context(content), segment.updated(content)  # The paper's [m, h], and its h.
        # The streams are joined as [B, T + P, C] where they use the same weights, so that those are read once.
        both = updated if query is None else torch.cat([updated, query], dim=1)
        queries, keys, values = self.project(both, context)
        by_key = memory.all_keys(self, content, keys, values, segment)
        biases, dropout = self.biases(), self.dropout.p if self.dropout.training else 0.0
        if segment.mask.segment_ids is None:
            biases = biases._replace(content=mark_used(biases.content, self.seg_embed, self.r_s_bias))
        weights: object
        if query is None or segment.query_mask is None:
            attended, weights = segment.attend(queries, by_key, biases, segment.mask, dropout)
        else:
            content_queries, query_queries = _split_streams(queries, query)
            for_content, content_weights = segment.attend(content_queries, by_key, biases, segment.mask, dropout)
            for_query, query_weights = segment.attend(query_queries, by_key, biases, segment.query_mask, dropout)
            attended, weights = torch.cat([for_content, for_query], dim=1), (content_weights, query_weights)
        both = self.layer_norm(both + self.dropout(self.projection("o", attended)))
        content, query = (both, None) if query is None else _split_streams(both, query)
        return content, query, context, weights

    def projection(self, name: str, states: Tensor) -> Tensor:
        """Apply `q`, `k`, `v` or `r` to [B, T, C], or `o` to [B, T, H * D]. Under an adapter, each is a module."""
        weight = getattr(self, name)
        return self.matmul(states, to_linear(name, weight)) if isinstance(weight, Tensor) else weight(states)

    def project(self, hidden: Tensor, context: Tensor) -> Sequence[Tensor]:
        return self.projection("q", hidden), *self.keys_and_values(context)

    def keys_and_values(self, states: Tensor) -> Sequence[Tensor]:
        return self.projection("k", states), self.projection("v", states)

    def position_keys(self, encodings: Tensor) -> Tensor:
        return self.projection("r", encodings)

    def output(self, attended: Tensor) -> Tensor:
        return self.projection("o", attended)

    def biases(self) -> Biases:
        return Biases(self.r_w_bias, self.r_r_bias, self.r_s_bias, self.seg_embed)


def _split_streams(both: Tensor, query: Tensor) -> tuple[Tensor, ...]:
    return both.split_with_sizes([both.shape[1] - query.shape[1], query.shape[1]], dim=1)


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


class XLNetLayer(Layer, stock.XLNetLayer):
    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)
        self.rel_attn: XLNetRelativeAttention = XLNetRelativeAttention(config)
        self.ff = XLNetFeedForward(config)
        LIVE_LAYERS.add(self)

    def forward(  # type: ignore[override]
        self, content: Tensor, query: Tensor | None, memory: LayerMemory, segment: Segment
    ) -> tuple[Tensor, Tensor | None, Tensor, object]:
        content, query, context, weights = self.rel_attn(content, query, memory, segment)
        if query is None:
            return self.ff(content), None, context, weights
        content, query = _split_streams(self.ff(torch.cat([content, query], dim=1)), query)
        return content, query, context, weights

    def parts(self) -> LayerParts:
        attention, ff = self.rel_attn, self.ff
        projections = {name: getattr(attention, name) for name in PROJECTIONS}
        projections |= {name: to_linear(name, one) for name, one in projections.items() if isinstance(one, Tensor)}
        dense = (ff.layer_1, ff.activation_function, ff.layer_2) if isinstance(ff, XLNetFeedForward) else ()
        return LayerParts(attention, projections, ff, dense, pre_norm=False)


class XLNetModel(XLNetPreTrainedModel, RecurrentBaseModel, stock.XLNetModel):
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
        segment_len: int | None = None,
        hints: Hints | None = None,
    ) -> BaseOutput:
        """Read one segment, or a longer input in segments. With targets, the output is the query stream.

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
            segment_len: Overrides the config for this call. -1 reads the input in one piece.
            hints: What a head or `generate` passes to save work. Leave it out.
        """
        config, hints = self.config, hints or Hints()
        if head_mask is not None or position_ids is not None:
            name = "position_ids" if head_mask is None else "head_mask"
            raise ValueError(f"This model has no use for {name}: leave it out, or pass None.")
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        if segment_len != -1 and (segment_len is not None or getattr(config, "segment_len", None)):
            rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
            rows = rows._replace(resets=resets, target_positions=target_positions, input_q=input_q)
            inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems)
            inputs = inputs._replace(use_mems=use_mems, reuse_len=reuse_len, bi_data=bi_data)
            if segment_len := segment_len_for(self, rows, segment_len):
                return read_own_rows(self, XLNetModel.forward, inputs, segment_len)
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        use_mems = use_cache if use_mems is None else use_mems
        use_mems = (config.use_mems_train if self.training else config.use_mems_eval) if use_mems is None else use_mems
        mem_len = config.mem_len if mem_len is None else None if mem_len < 0 else check_mem_len(config, mem_len)
        bi_data = config.bi_data if bi_data is None else bi_data
        if bi_data and batch % 2:
            raise ValueError(f"bi_data needs an even batch size, half forwards and half reversed, but it is {batch}.")

        # 1. The two streams' first states, and the memory.
        targets, transfer = None, None if hints.is_generated else hints.transfer
        if target_mapping is not None or target_positions is not None:
            targets = positions_to_predict(target_mapping, target_positions, batch, length)
        targets_copy = None if targets is None or transfer is None else HostCopy(targets, transfer)
        content, ids = embed(self.word_embedding, input_ids, inputs_embeds, transfer)
        content, query = self._first_states(content, targets, input_q)
        past = contents_of(mems, content, len(self.layer))
        streams, kept_len = [content] if query is None else [content, query], mem_len if use_mems else 0
        shows_layers = bool(output_attentions or output_hidden_states)
        plan = Plan(self, self.layer, self.dropout, streams, past, kept_len, hints, shows_layers)

        # 2. Who sees whom. The values that need a check reach the host here, all at once.
        reset_flags = None if resets is None else HostCopy(check_resets(resets, content), hints.transfer)
        is_token = padding_mask(attention_mask, input_mask, batch, length)
        mask = Mask.of_padding(content, is_token, past.length, past.mask, past.host_mask, hints.transfer)
        mask = self._content_mask(mask, batch, perm_mask, token_type_ids, reset_flags)
        if ids is not None:
            check_ids("input_ids", ids, self.word_embedding.num_embeddings, "the vocabulary has {} tokens")
        if targets_copy is not None:
            check_targets(targets_copy, length, is_from_mapping=target_mapping is not None)
        segment = Segment(mask, None if query is None else mask.for_queries_at(targets, sees_self=False))
        reuse_len = config.reuse_len if reuse_len is None else reuse_len
        segment, recurrence = plan.prepare(segment, detach_mems, output_attentions, reuse_len or 0, bi_data)
        if (decoded := plan.decode(segment, recurrence)) is not None:  # One token, from a KV cache.
            return BaseOutput(decoded, recurrence.next_mems())

        # 3. The layers. What each one is given becomes its next memory.
        content, hidden_states, attentions = segment.pack(content), [content, query] if output_hidden_states else [], []
        for layer, memory, own_segment in plan.steps(segment):
            content, query, context, weights = layer(content, query, memory, own_segment)
            recurrence.keep(memory, context, own_segment)
            hidden_states += [content, query] if output_hidden_states else []
            attentions += [weights] if output_attentions else []
        all_states = tuple(states for states in hidden_states if states is not None)
        # If the last layer computed only the position that a head reads, that state stands at all of them.
        last = self.dropout(content).expand(-1, length, -1) if query is None else self.dropout(query)
        mems = recurrence.next_mems(past.is_from_list)
        return BaseOutput(last, mems, all_states or None, tuple(attentions) or None)

    def _first_states(
        self, content: Tensor, targets: Tensor | None, input_q: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The content stream starts from the embedded tokens. The query stream knows where they are, but not what."""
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


def attention_modules(model: nn.Module) -> dict[str, XLNetRelativeAttention]:
    return {name: module for name, module in model.named_modules() if isinstance(module, XLNetRelativeAttention)}
