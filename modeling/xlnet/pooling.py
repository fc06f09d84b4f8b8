"""Reducing a sequence to one vector, whichever side it is padded on."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import get_activation
from transformers.models.xlnet import modeling_xlnet as stock

from ..padding import last_token, take_positions
from .config import XLNetConfig


class AttentionPooling(nn.Module):
    """One learned query attends to the sequence, without positions or a residual connection."""

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        width = config.n_head * (config.d_head or 0)
        self.summary_bias = nn.Parameter(torch.empty(config.d_model))
        self.query = nn.Linear(config.d_model, width, bias=False)
        self.key = nn.Linear(config.d_model, width, bias=False)
        self.value = nn.Linear(config.d_model, width, bias=False)
        self.output = nn.Linear(width, config.d_model, bias=False)
        self.layer_norm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """[B, T, C] -> [B, C]"""
        query = self.query(self.summary_bias[None]).view(self.n_head, -1)
        keys, values = (layer(hidden).unflatten(-1, (self.n_head, -1)) for layer in (self.key, self.value))
        scores = torch.einsum("hd,bthd->bht", query * query.shape[-1] ** -0.5, keys)
        weights = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(dim=-1)
        pooled = torch.einsum("bht,bthd->bhd", self.dropout(weights), values).flatten(1)
        summary: Tensor = self.layer_norm(self.dropout(self.output(pooled)))
        return summary


class XLNetSequenceSummary(stock.XLNetSequenceSummary):
    """Pool by the config's `summary_type`, then project."""

    summary: Any
    first_dropout: Any
    last_dropout: Any

    def __init__(self, config: XLNetConfig) -> None:
        nn.Module.__init__(self)  # transformers' constructor refuses attention pooling.
        self.summary_type = config.summary_type
        if self.summary_type == "attn":
            self.attention = AttentionPooling(config)
        self.summary = nn.Linear(config.d_model, config.d_model) if config.summary_use_proj else nn.Identity()
        self.activation = get_activation(config.summary_activation or "linear")
        self.first_dropout = nn.Dropout(getattr(config, "summary_first_dropout", 0.0))
        self.last_dropout = nn.Dropout(config.summary_last_dropout)

    def position(self, attention_mask: Tensor) -> Tensor | None:
        """The one position [B] that is read, or None if all are."""
        if self.summary_type in ("mean", "attn"):
            return None
        return attention_mask.long().argmax(dim=1) if self.summary_type == "first" else last_token(attention_mask)

    def forward(
        self, hidden_states: Tensor, cls_index: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> Tensor:
        """[B, T, C] -> [B, C], over the tokens of `attention_mask` [B, T]. `cls_index` [B] is for that type."""
        if attention_mask is None:
            attention_mask = torch.ones_like(hidden_states[..., 0], dtype=torch.bool)
        mask = attention_mask.to(hidden_states.device)
        position = cls_index if self.summary_type == "cls_index" and cls_index is not None else self.position(mask)
        if position is not None:
            pooled = take_positions(hidden_states, position[:, None])[:, 0]
        elif self.summary_type == "attn":
            pooled = self.attention(hidden_states, mask)
        else:
            shares = mask / mask.sum(dim=1, keepdim=True).clamp(min=1)
            pooled = (hidden_states * shares[..., None].to(hidden_states.dtype)).sum(dim=1)
        summary: Tensor = self.last_dropout(self.activation(self.summary(self.first_dropout(pooled))))
        return summary
