"""Reducing a sequence to one vector, whichever side it is padded on."""

import torch
from torch import Tensor, nn
from transformers.activations import get_activation

from ..padding import last_token, take_positions
from ..processor import Dropout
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
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """[B, T, C] -> [B, C]"""
        query = self.query(self.summary_bias[None]).view(self.n_head, -1)
        keys, values = (layer(hidden).unflatten(-1, (self.n_head, -1)) for layer in (self.key, self.value))
        scores = torch.einsum("hd,bthd->bht", query * query.shape[-1] ** -0.5, keys)
        weights = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(dim=-1)
        pooled = torch.einsum("bht,bthd->bhd", self.dropout(weights), values).flatten(1)
        summary: Tensor = self.layer_norm(self.dropout(self.output(pooled)))
        return summary


class SequenceSummary(nn.Module):
    """Pool by the config's `summary_type`, then project."""

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.summary_type = config.summary_type
        if self.summary_type == "attn":
            self.attention = AttentionPooling(config)
        self.summary = nn.Linear(config.d_model, config.d_model) if config.summary_use_proj else nn.Identity()
        self.activation = get_activation(config.summary_activation or "linear")
        self.first_dropout = Dropout(getattr(config, "summary_first_dropout", 0.0))
        self.last_dropout = Dropout(config.summary_last_dropout)

    def position(self, mask: Tensor) -> Tensor | None:
        """The one position [B] that is read, or None if all are."""
        if self.summary_type in ("mean", "attn"):
            return None
        return mask.long().argmax(dim=1) if self.summary_type == "first" else last_token(mask)

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, T, C] -> [B, C], over the real tokens of `mask` [B, T]."""
        if mask is None:
            mask = hidden.new_ones(hidden.shape[:2], dtype=torch.bool)
        mask = mask.to(hidden.device)
        position = self.position(mask)
        if position is not None:
            pooled = take_positions(hidden, position[:, None])[:, 0]
        elif self.summary_type == "attn":
            pooled = self.attention(hidden, mask)
        else:
            shares = mask / mask.sum(dim=1, keepdim=True).clamp(min=1)
            pooled = (hidden * shares[..., None].to(hidden.dtype)).sum(dim=1)
        summary: Tensor = self.last_dropout(self.activation(self.summary(self.first_dropout(pooled))))
        return summary
