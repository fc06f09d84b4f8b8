"""Transformer-XL (Dai, Yang et al., 2019). Attribute names are those of the stored tensors."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..attention.masks import Scope
from ..attention.scopes import scope_over, within_memory_length
from ..attention.scores import Keys
from ..checks import as_memory, check_tokens, padding_mask
from ..layers import LayerPlan, RecurrentLayer, RelativeAttention, mark_used
from ..memory.recurrence import Memory
from ..outputs import BaseOutput, honours_return_dict
from ..pretrained import ConfigField
from ..processor import Dropout, project
from ..stack import RecurrentStack, Segment
from .adaptive import AdaptiveEmbedding
from .config import TransfoXLConfig
from .pretrained import StoredFrequencies, TransfoXLPreTrainedModel


class TransfoXLAttention(RelativeAttention):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config.n_head)
        self.width = config.n_head * config.d_head
        self.pre_lnorm = config.pre_lnorm
        self.qkv_net = nn.Linear(config.d_model, 3 * self.width, bias=False)
        self.r_net = nn.Linear(config.d_model, self.width, bias=False)
        self.o_net = nn.Linear(self.width, config.d_model, bias=False)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_epsilon)
        self.drop = Dropout(config.dropout)
        self.dropatt = Dropout(config.dropatt)
        if config.untie_r:
            self.r_w_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))
            self.r_r_bias = nn.Parameter(torch.empty(config.n_head, config.d_head))

    def cached_modules(self) -> list[nn.Module]:
        return [self.qkv_net, self.r_net, *([self.layer_norm] if self.pre_lnorm else [])]

    def project_segment(self, hidden: Tensor, plan: LayerPlan) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = project(self.qkv_net, self._normalised(hidden)).split(self.width, dim=-1)
        return plan.updated_rows(queries), plan.content_rows(keys), plan.content_rows(values)

    def project_memory(self, states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = project(self.qkv_net, self._normalised(states), slice(self.width, None)).split(self.width, -1)
        return keys, values

    def project_positions(self, encodings: Tensor) -> Tensor:
        return project(self.r_net, encodings)

    def make_keys(self, content: Tensor, values: Tensor, positions: Tensor, plan: LayerPlan) -> Keys:
        content_bias, position_bias = plan.shared_biases or (self.r_w_bias, self.r_r_bias)
        return Keys(content, values, positions, plan.far, content_bias, position_bias)

    def weight_dropout(self) -> float:
        return self.dropatt.p if self.dropatt.training else 0.0

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.drop(project(self.o_net, attended))
        output: Tensor = hidden if self.pre_lnorm else self.layer_norm(hidden)
        return output

    def _normalised(self, hidden: Tensor) -> Tensor:
        normalised: Tensor = self.layer_norm(hidden) if self.pre_lnorm else hidden
        return normalised


class TransfoXLFeedForward(nn.Module):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.pre_lnorm = config.pre_lnorm
        self.CoreNet = nn.Sequential(
            nn.Linear(config.d_model, config.d_inner),
            nn.ReLU(),
            Dropout(config.dropout),
            nn.Linear(config.d_inner, config.d_model),
            Dropout(config.dropout),
        )
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_epsilon)

    def forward(self, hidden: Tensor) -> Tensor:
        widen, activation, inner_dropout, narrow, dropout = self.CoreNet
        inner = activation(project(widen, self.layer_norm(hidden) if self.pre_lnorm else hidden))
        hidden = hidden + dropout(project(narrow, inner_dropout(inner)))
        output: Tensor = hidden if self.pre_lnorm else self.layer_norm(hidden)
        return output


class TransfoXLLayer(RecurrentLayer):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.dec_attn = TransfoXLAttention(config)
        self.pos_ff = TransfoXLFeedForward(config)

    def sublayers(self) -> tuple[RelativeAttention, nn.Module]:
        return self.dec_attn, self.pos_ff


class TransfoXLModel(TransfoXLPreTrainedModel, RecurrentStack):
    """Transformer-XL without a head."""

    n_token = ConfigField()
    d_embed = ConfigField()
    n_head = ConfigField()
    d_head = ConfigField()

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config)
        self.word_emb: nn.Module = AdaptiveEmbedding(config)
        self.layers = nn.ModuleList(TransfoXLLayer(config) for _ in range(config.n_layer))
        self.pos_emb = StoredFrequencies(config.d_model)
        self.drop = Dropout(config.dropout)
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
        *,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        _pooled: Tensor | None = None,
    ) -> BaseOutput:
        """Read one segment. The heads take the same arguments.

        Args:
            input_ids: [B, T]
            mems: The `mems` that the previous segment returned, or a list of [M, B, C] tensors.
            head_mask: [H] or [layers, H], a factor for each head's output.
            inputs_embeds: [B, T, C] in place of `input_ids`.
            attention_mask: [B, T], 0 at padding. Padding is neither seen, remembered nor counted as distance.
            use_cache: False returns no `mems`.
            mem_len: Overrides the config for this call. -1 keeps everything.
        """
        config = self.config
        batch, length = check_tokens(input_ids, inputs_embeds, config)
        mask = padding_mask(attention_mask, None, batch, length)
        if inputs_embeds is None:
            hidden = self.drop(self.word_emb(input_ids))
        else:
            hidden = self.drop(mark_used(inputs_embeds, *self.word_emb.parameters()))
        mem_len = config.mem_len if mem_len is None else mem_len
        memory = as_memory(mems, len(self.layers), hidden)
        if memory is None and config.zero_init_mems and mem_len > 0:
            memory = Memory([hidden.new_zeros(1, batch, config.d_model).expand(mem_len, -1, -1)] * len(self.layers))

        segment = Segment(
            hidden,
            memory,
            self._windowed(replace(scope_over(memory, hidden, mask, skip_padding=True), causal=True), mem_len),
            mem_len=0 if use_cache is False else None if mem_len < 0 else mem_len,
            pooled=_pooled,
            shared_biases=None if config.untie_r else (self.r_w_bias, self.r_r_bias),
            head_mask=None if head_mask is None else head_mask.expand(config.n_layer, config.n_head),
        )
        result = self._run_layers(self.layers, self.drop, segment, output_attentions, output_hidden_states)
        return BaseOutput(
            last_hidden_state=self.drop(result.last),
            mems=result.memory,
            hidden_states=None if result.hidden_states is None else tuple(result.hidden_states),
            attentions=None if result.attentions is None else tuple(weights for (weights,) in result.attentions),
        )

    def _windowed(self, scope: Scope, mem_len: int) -> Scope:
        if not self.config.same_length or mem_len <= 0:
            return scope
        return within_memory_length(scope) if self.config.window_follows_memory else replace(scope, reach=mem_len - 1)
