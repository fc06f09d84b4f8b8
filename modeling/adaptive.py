"""Adaptive input embeddings (Baevski and Auli, 2019) and the adaptive softmax (Grave et al., 2017).

The vocabulary is sorted by frequency and cut into clusters. Rare clusters get narrow vectors, and the softmax
scores a cluster's words only after choosing the cluster.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .checks import IGNORE_INDEX
from .configuration_transfo_xl import TransfoXLConfig
from .losses import precise
from .processor import is_tracing, linear, project


def _table_shapes(config: TransfoXLConfig) -> list[tuple[int, int]]:
    """Rows and width of each table. Clusters of equal width share one."""
    if config.div_val == 1:
        return [(config.vocab_size, config.d_embed)]
    return [(len(ids), config.d_embed // config.div_val**index) for index, ids in enumerate(config.clusters)]


class Projections(nn.ParameterList):
    """Matrices [C, width] between the model and each table, or none if the widths are all the model's."""

    def __init__(self, config: TransfoXLConfig, widths: list[int]) -> None:
        needed = config.div_val > 1 or config.d_embed != config.d_model
        super().__init__(nn.Parameter(torch.empty(config.d_model, width)) for width in widths if needed)


class AdaptiveEmbedding(nn.Module):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.config = config
        shapes = _table_shapes(config)
        self.emb_layers = nn.ModuleList(nn.Embedding(rows, width) for rows, width in shapes)
        self.emb_projs = Projections(config, [width for _, width in shapes])

    @property
    def num_embeddings(self) -> int:
        return self.config.vocab_size

    @property
    def embedding_dim(self) -> int:
        return self.config.d_model

    def forward(self, input_ids: Tensor) -> Tensor:
        """[B, T] -> [B, T, C]"""
        if len(self.emb_layers) == 1:
            embedded = self._look_up(0, input_ids)
        else:
            # Every table embeds every token. That costs less than a layer's projection, and needs no dynamic shape.
            embedded = self._look_up(0, input_ids.clamp(max=self.config.clusters[0].stop - 1))
            for index, ids in enumerate(self.config.clusters[1:], start=1):
                candidate = self._look_up(index, (input_ids - ids.start).clamp(0, len(ids) - 1))
                embedded = torch.where((input_ids >= ids.start)[..., None], candidate, embedded)
        scaled: Tensor = embedded * self.config.d_model**0.5
        # Autocast narrows the projection's output, but the residual stream keeps the weights' precision.
        return scaled.to(self.emb_projs[0].dtype) if len(self.emb_projs) else scaled

    def _look_up(self, table: int, rows: Tensor) -> Tensor:
        vectors: Tensor = self.emb_layers[table](rows)
        return linear(vectors, self.emb_projs[table]) if len(self.emb_projs) else vectors


class AdaptiveSoftmax(nn.Module):
    """The head scores the first cluster's words and then each other cluster as a whole."""

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.config = config
        shapes, tails = _table_shapes(config), len(config.clusters) - 1
        if tails:
            self.cluster_weight = nn.Parameter(torch.empty(tails, config.d_embed))
            self.cluster_bias = nn.Parameter(torch.empty(tails))
        self.out_layers = nn.ModuleList(nn.Linear(width, rows) for rows, width in shapes)
        self.out_projs = Projections(config, [config.d_embed // config.div_val**index for index in range(tails + 1)])

    def forward(
        self, hidden: Tensor, targets: Tensor | None, scored: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The losses [B, T] of `targets` given `hidden` [B, T, C], and the log-probabilities [B, S, V] of `scored`."""
        log_probs = None if scored is None else self._log_probs(scored)
        if targets is None:
            return None, log_probs
        if log_probs is not None and scored is hidden:
            losses = F.nll_loss(log_probs.flatten(0, 1), targets.flatten(), reduction="none")
        else:
            losses = self._losses(hidden.flatten(0, 1), targets.flatten())
        return losses.view(targets.shape), log_probs

    def _log_probs(self, hidden: Tensor) -> Tensor:
        head = self._head_logits(hidden).log_softmax(dim=-1)
        first, *tails = self.config.clusters
        if not tails:
            return head
        parts = [
            self._word_logits(index + 1, hidden).log_softmax(dim=-1) + head[..., len(first) + index, None]
            for index in range(len(tails))
        ]
        return torch.cat([head[..., : len(first)], *parts], dim=-1)

    def _losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The losses [N]. A tail is scored only for the rows [N, C] whose target lies in it."""
        first, *tails = self.config.clusters
        head_targets, losses = targets, precise(hidden.new_zeros(targets.shape))
        for index, ids in enumerate(tails):
            inside = (targets >= ids.start) & (targets < ids.stop)
            head_targets = head_targets.masked_fill(inside, len(first) + index)
            rows = torch.arange(inside.shape[0], device=inside.device) if is_tracing() else inside.nonzero()[:, 0]
            words = (targets - ids.start).masked_fill(~inside, IGNORE_INDEX)[rows]
            logits = self._word_logits(index + 1, hidden.index_select(0, rows))
            losses = losses.index_add(0, rows, F.cross_entropy(logits, words, reduction="none"))
        return losses + F.cross_entropy(self._head_logits(hidden), head_targets, reduction="none")

    def _head_logits(self, hidden: Tensor) -> Tensor:
        narrowed = self._narrow(0, hidden)
        words = self._table_logits(0, narrowed)
        if len(self.config.clusters) == 1:
            return precise(words)
        return precise(torch.cat([words, F.linear(narrowed, self.cluster_weight, self.cluster_bias)], dim=-1))

    def _word_logits(self, cluster: int, hidden: Tensor) -> Tensor:
        return precise(self._table_logits(cluster, self._narrow(cluster, hidden)))

    def _narrow(self, cluster: int, hidden: Tensor) -> Tensor:
        return linear(hidden, self.out_projs[cluster].T) if len(self.out_projs) else hidden

    def _table_logits(self, cluster: int, narrowed: Tensor) -> Tensor:
        if len(self.out_layers) == len(self.config.clusters):
            return project(self.out_layers[cluster], narrowed)
        ids = self.config.clusters[cluster]
        return project(self.out_layers[0], narrowed, slice(ids.start, ids.stop))
