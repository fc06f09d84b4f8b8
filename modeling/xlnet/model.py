"""XLNet (Yang, Dai et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.activations import get_activation

from ..attention.masks import Scope
from ..attention.scopes import scope_over, within_memory_length
from ..attention.scores import Keys
from ..checks import as_memory, check_ids, check_shape, check_tokens, padding_mask
from ..layers import LayerPlan, RecurrentLayer, RelativeAttention, mark_used
from ..outputs import BaseOutput, honours_return_dict
from ..pretrained import ConfigField
from ..processor import Dropout, project
from ..stack import RecurrentStack, Segment
from ..tracing import is_tracing
from .config import XLNetConfig
from .file_format import accept_stock_tensors
from .pretrained import XLNetPreTrainedModel


class XLNetAttention(RelativeAttention):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config.n_head)
        heads = (config.n_head, config.d_head or 0)
        width = heads[0] * heads[1]
        self.q = nn.Linear(config.d_model, width, bias=False)
        self.k = nn.Linear(config.d_model, width, bias=False)
        self.v = nn.Linear(config.d_model, width, bias=False)
        self.r = nn.Linear(config.d_model, width, bias=False)
        self.o = nn.Linear(width, config.d_model, bias=False)
        self.r_w_bias = nn.Parameter(torch.empty(heads))
        self.r_r_bias = nn.Parameter(torch.empty(heads))
        self.r_s_bias = nn.Parameter(torch.empty(heads))
        self.seg_embed = nn.Parameter(torch.empty(2, *heads))
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.dropout)
        self.register_load_state_dict_pre_hook(accept_stock_tensors)  # type: ignore[no-untyped-call]

    def cached_modules(self) -> list[nn.Module]:
        return [self.k, self.v, self.r]

    def project_segment(self, hidden: Tensor, plan: LayerPlan) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = self.project_memory(plan.content_rows(hidden))
        return project(self.q, plan.updated_rows(hidden).contiguous()), keys, values

    def project_memory(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states = states.contiguous()
        return project(self.k, states), project(self.v, states)

    def project_positions(self, encodings: Tensor) -> Tensor:
        return project(self.r, encodings)

    def make_keys(self, content: Tensor, values: Tensor, positions: Tensor, plan: LayerPlan) -> Keys:
        content_bias: Tensor = self.r_w_bias
        if plan.content.segments is None:
            content_bias = mark_used(content_bias, self.seg_embed, self.r_s_bias)
        return Keys(content, values, positions, plan.far, content_bias, self.r_r_bias, self.seg_embed, self.r_s_bias)

    def weight_dropout(self) -> float:
        return self.dropout.p if self.dropout.training else 0.0

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        output: Tensor = self.layer_norm(hidden + self.dropout(project(self.o, attended)))
        return output


class XLNetFeedForward(nn.Module):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.layer_1 = nn.Linear(config.d_model, config.d_inner)
        self.layer_2 = nn.Linear(config.d_inner, config.d_model)
        # `gelu_new` is the tanh formula spelt out in eight steps. PyTorch has it in one.
        name = "gelu_pytorch_tanh" if config.ff_activation == "gelu_new" else config.ff_activation
        self.activation_function = get_activation(name)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        inner = self.dropout(self.activation_function(project(self.layer_1, hidden)))
        output: Tensor = self.layer_norm(hidden + self.dropout(project(self.layer_2, inner)))
        return output


class XLNetLayer(RecurrentLayer):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.rel_attn = XLNetAttention(config)
        self.ff = XLNetFeedForward(config)

    def sublayers(self) -> tuple[RelativeAttention, nn.Module]:
        return self.rel_attn, self.ff


class XLNetModel(XLNetPreTrainedModel, RecurrentStack):
    """XLNet without a head."""

    reuse_len = ConfigField()
    bi_data = ConfigField()

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.word_embedding: nn.Module = nn.Embedding(config.vocab_size, config.d_model)
        self.mask_emb = nn.Parameter(torch.empty(1, 1, config.d_model))
        self.layer = nn.ModuleList(XLNetLayer(config) for _ in range(config.n_layer))
        self.dropout = Dropout(config.dropout)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.word_embedding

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
        *,
        use_cache: bool | None = None,
        target_positions: Tensor | None = None,
        input_q: Tensor | None = None,
        mem_len: int | None = None,
        reuse_len: int | None = None,
        bi_data: bool | None = None,
        _pooled: Tensor | None = None,
    ) -> BaseOutput:
        """Read one segment. With targets, the output is the query stream. The heads take the same arguments.

        Args:
            input_ids: [B, T]
            attention_mask: [B, T], 0 at padding. `input_mask` is the same with 1 at padding.
            mems: The `mems` that the previous segment returned, or a list of [M, B, C] tensors.
            perm_mask: [B, T, T], 1 where position i may not see position j. The content stream always sees itself.
            target_mapping: [B, P, T] a one-hot row for each position to predict, or zeros for an unused slot.
            token_type_ids: [B, T] segment ids. Only equality matters, and the memory is segment 0.
            inputs_embeds: [B, T, C] in place of `input_ids`.
            use_mems: Whether to return `mems`; by default as the config says. `use_cache` is another name for it.
            target_positions: [B, P] `target_mapping` as indices. -1 is unused, and T is the position after the input.
            input_q: [B, T], 1 at the positions to predict. Runs the query stream at every position.
            mem_len, reuse_len, bi_data: Override the config for this call. `mem_len=-1` keeps everything.
        """
        config = self.config
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        mask = padding_mask(attention_mask, input_mask, batch, length)
        bi_data = config.bi_data if bi_data is None else bi_data
        if bi_data and batch % 2:
            raise ValueError(f"bi_data needs an even batch size, half forwards and half reversed, but it is {batch}.")
        if inputs_embeds is None:
            hidden = self.word_embedding(input_ids)
        else:
            hidden = mark_used(inputs_embeds, *self.word_embedding.parameters())
        memory = as_memory(mems, len(self.layer), hidden)
        # Within a lone segment, masked positions keep their distance, as they do in the authors' code.
        scope = scope_over(memory, hidden, mask, skip_padding=memory is not None)
        content = self._restricted(scope, batch, perm_mask, token_type_ids)
        targets = _targets(target_mapping, target_positions, batch, length)
        hidden, query = self._with_query_stream(hidden, content, targets, input_q)

        use_mems = use_cache if use_mems is None else use_mems
        if use_mems is None:
            use_mems = config.use_mems_train if self.training else config.use_mems_eval
        mem_len = config.mem_len if mem_len is None else None if mem_len < 0 else mem_len
        segment = Segment(
            self.dropout(hidden),
            memory,
            content,
            mem_len=mem_len if use_mems else 0,
            reuse_len=config.reuse_len if reuse_len is None else reuse_len,
            query=query,
            pooled=_pooled,
            both_directions=bi_data,
        )
        result = self._run_layers(self.layer, self.dropout, segment, output_attentions, output_hidden_states)

        hidden_states = attentions = None
        if result.hidden_states is not None:
            hidden_states = tuple(result.hidden_states)
            if query is not None:
                sizes = [length, query.query_len]
                hidden_states = tuple(stream for both in hidden_states for stream in both.split(sizes, dim=1))
        if result.attentions is not None:
            attentions = tuple(streams[0] if query is None else streams for streams in result.attentions)
        return BaseOutput(self.dropout(result.last), result.memory, hidden_states, attentions)

    def _restricted(self, scope: Scope, batch: int, perm_mask: Tensor | None, token_type_ids: Tensor | None) -> Scope:
        """Add the direction, the factorization order (section 2.3) and the segments (section 2.5) to a scope."""
        length = scope.segment_len
        if self.config.attn_type == "uni":
            scope = replace(within_memory_length(scope) if self.config.same_length else scope, causal=True)
        if perm_mask is not None:
            if perm_mask.dim() == 3 and perm_mask.shape[0] == 1:
                perm_mask = perm_mask.expand(batch, -1, -1)
            scope = replace(scope, perm_mask=check_shape("perm_mask", perm_mask, batch, length, length).bool())
        if token_type_ids is not None:
            check_shape("token_type_ids", token_type_ids, batch, length)
            scope = replace(scope, segments=nn.functional.pad(token_type_ids, (scope.memory_len, 0)))
        return scope

    def _with_query_stream(
        self, hidden: Tensor, content: Scope, targets: Tensor | None, input_q: Tensor | None
    ) -> tuple[Tensor, Scope | None]:
        """Append the query stream's first states, which know where their tokens are but not what (section 2.3)."""
        blank = self.mask_emb.to(hidden)
        if targets is not None:
            queries = blank.expand(*targets.shape, -1)
        elif input_q is not None:
            queries = torch.where(check_shape("input_q", input_q, *hidden.shape[:2]).bool()[..., None], blank, hidden)
        else:
            return mark_used(hidden, self.mask_emb), None
        return torch.cat([hidden, queries], dim=1), content.at(targets, sees_self=False)


def _targets(mapping: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor | None:
    """The positions [B, P] to predict, from either form."""
    if positions is not None:
        if mapping is not None:
            raise ValueError("Pass target_mapping or target_positions, not both.")
        check_shape("target_positions", positions, batch, positions.shape[-1])
        check_ids("target_positions", positions, length + 1, f"the input has {length} tokens", ignored=-1)
        return positions.long()
    if mapping is None:
        return None
    if mapping.dim() != 3 or mapping.shape[0] not in (1, batch) or mapping.shape[2] != length:
        raise ValueError(f"target_mapping must have the shape [{batch}, targets, {length}], not {list(mapping.shape)}.")
    chosen = (mapping == 1).long()
    if not is_tracing() and ((mapping != 0).sum(dim=-1) > chosen.amax(dim=-1)).any():
        raise ValueError("Each row of target_mapping must hold a single 1, or only zeros.")
    return chosen.argmax(dim=-1).masked_fill(chosen.amax(dim=-1) == 0, -1).expand(batch, -1)
