"""Adaptive input embeddings (Baevski and Auli, 2019) and the adaptive softmax (Grave et al., 2017).

The vocabulary is sorted by frequency and cut into clusters. Rare clusters get narrow vectors, and the softmax
scores a cluster's words only after choosing the cluster.
"""

from itertools import pairwise
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import IGNORE_INDEX, HostCopy
from ..fast.cpu_ops import all_outputs, linear, linear_in_parts
from ..fast.large_table import embedding_table
from ..heads.losses import precise
from .config import TransfoXLConfig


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

    # Offloaded weights are fetched when their module is called, which a plain ParameterList forbids.
    __call__ = nn.Module.__call__

    def forward(self, index: int, rows: Tensor, to_model: bool) -> Tensor:
        """From the width of table `index` to the model's, or back."""
        if not len(self):
            return rows
        return linear(rows, self[index] if to_model else self[index].T)


class _NoSingleTable(Tensor):
    """The shape, dtype and device of a table that does not exist. A copy of the clusters would swallow any write."""

    tables: Any

    def __new__(cls, shape: tuple[int, int], tables: Any) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=tables[0].weight.dtype, device=tables[0].weight.device)
        weight.tables = tables
        return weight

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("An adaptive embedding has a table for each cluster. Call it, or use its `emb_layers`.")

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    @property
    def requires_grad(self) -> bool:
        return any(table.weight.requires_grad for table in self.tables)

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        """Freezing the embedding's `weight` freezes all its tables."""
        for table in self.tables:
            table.weight.requires_grad_(mode)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the clusters of an adaptive embedding, together {list(self.shape)}>"


class AdaptiveEmbedding(nn.Module):
    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__()
        self.config, self.num_embeddings, self.embedding_dim = config, config.vocab_size, config.d_model
        shapes = _table_shapes(config)
        self.emb_layers = nn.ModuleList(embedding_table(rows, width) for rows, width in shapes)
        self.emb_projs = Projections(config, [width for _, width in shapes])

    @property
    def weight(self) -> Tensor:
        """The table, if there is just one. Scripts read the size of the vocabulary from its shape."""
        if len(self.emb_layers) == 1:
            return cast(nn.Embedding, self.emb_layers[0]).weight
        return _NoSingleTable((self.num_embeddings, self.embedding_dim), self.emb_layers)

    def forward(self, input_ids: Tensor) -> Tensor:
        """[B, T] -> [B, T, C]"""
        if len(self.emb_layers) == 1:
            embedded = self._look_up(0, input_ids)
        else:
            # Every table embeds every token. That costs less than a layer's projection, and needs no dynamic shape.
            edges = [*(self.config.cutoffs or ()), self.config.vocab_size]
            embedded = self._look_up(0, input_ids.clamp(max=edges[0] - 1))
            for index, (start, stop) in enumerate(pairwise(edges), start=1):
                if start < stop:
                    candidate = self._look_up(index, (input_ids - start).clamp(0, stop - start - 1))
                    embedded = torch.where((input_ids >= start)[..., None], candidate, embedded)
        scaled: Tensor = embedded * self.config.d_model**0.5
        # Autocast narrows the projection's output, but the residual stream keeps the weights' precision.
        return scaled.to(self.emb_projs[0].dtype) if len(self.emb_projs) else scaled

    def _look_up(self, table: int, rows: Tensor) -> Tensor:
        vectors: Tensor = self.emb_projs(table, self.emb_layers[table](rows), to_model=True)
        return vectors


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

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "An adaptive softmax has no single `weight`, so a trainer that multiplies by the output layer itself, "
                "as TRL's do, would optimise the wrong loss. Use transformers' Trainer or MemoryTrainer, or a model "
                "with cutoffs=[], div_val=1 and d_embed=d_model."
            )
        return super().__getattr__(name)

    def log_prob(self, hidden: Tensor) -> Tensor:
        """The log-probabilities [..., V] of all words, given `hidden` [..., C]."""
        log_probs: Tensor = self(hidden, scored=hidden, both=True)[1]
        return log_probs

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        keep_order: bool = False,
        *,
        targets: HostCopy | None = None,
        scored: Tensor | None = None,
        both: bool = False,
    ) -> Any:
        """As in transformers 4: the losses [B * (T - 1)] of the shifted `labels`, or else log-probabilities [B * T, V].

        The losses are always in the order of their positions, whatever `keep_order` says. With `both`, it returns the
        losses [B, T] of `targets` given `hidden` [B, T, C], and the log-probabilities [B, S, V] of `scored` [B, S, C].
        """
        if not both:
            if labels is None:
                return self._log_probs(hidden.flatten(0, -2))
            return self._losses(hidden[..., :-1, :].flatten(0, -2), HostCopy(labels[..., 1:]))
        log_probs = None if scored is None else self._log_probs(scored)
        if targets is None:
            return None, log_probs
        if log_probs is not None and scored is hidden:
            losses = F.nll_loss(
                log_probs.flatten(0, 1), targets.tensor.flatten().to(log_probs.device, torch.long), reduction="none"
            )
        else:
            losses = self._losses(hidden.flatten(0, 1), targets)
        return losses.view(targets.tensor.shape), log_probs

    def _log_probs(self, hidden: Tensor) -> Tensor:
        clusters = self.config.clusters
        head, *tails = (logits.log_softmax(dim=-1) for logits in self._logits([hidden] * len(clusters), clusters))
        if not tails:
            return head
        words, *of_tails = head.split_with_sizes([head.shape[-1] - len(tails), *[1] * len(tails)], dim=-1)
        return torch.cat([words, *(tail + of_tail for tail, of_tail in zip(tails, of_tails, strict=True))], dim=-1)

    def _losses(self, hidden: Tensor, copy: HostCopy) -> Tensor:
        """The losses [N]. A tail is scored only for the rows [N, C] whose target lies in it."""
        first, *tails = clusters = self.config.clusters
        targets, known = copy.tensor.flatten().to(hidden.device, torch.long), copy.read()
        head_targets, tail_rows, tail_targets = targets, [], []
        for index, ids in enumerate(tails):
            inside = (targets >= ids.start) & (targets < ids.stop)
            head_targets = head_targets.masked_fill(inside, len(first) + index)
            if known is None:
                rows = torch.arange(inside.shape[0], device=inside.device)
            else:  # `nonzero` would make the host wait for the GPU.
                rows = (~inside).byte().argsort(stable=True)[: ((known >= ids.start) & (known < ids.stop)).sum()]
            tail_rows.append(rows)
            tail_targets.append((targets - ids.start).masked_fill(~inside, IGNORE_INDEX)[rows])
        head, *tail_logits = self._logits([hidden, *(hidden.index_select(0, rows) for rows in tail_rows)], clusters)
        losses = F.cross_entropy(head, head_targets, reduction="none")
        for rows, logits, words in zip(tail_rows, tail_logits, tail_targets, strict=True):
            losses = losses.index_add(0, rows, F.cross_entropy(logits, words, reduction="none"))
        return losses

    def _logits(self, states: list[Tensor], clusters: list[range]) -> list[Tensor]:
        """Each cluster's logits, from its own states [..., C]. The head's end with one for each tail."""
        states = [self.out_projs(index, rows, to_model=False) for index, rows in enumerate(states)]
        if len(self.out_layers) == len(states):
            logits = list(map(all_outputs, self.out_layers, states))
        else:
            logits = linear_in_parts(cast(nn.Linear, self.out_layers[0]), states, list(map(len, clusters)))
        if len(logits) > 1:
            logits[0] = torch.cat([logits[0], F.linear(states[0], self.cluster_weight, self.cluster_bias)], dim=-1)
        return [precise(part) for part in logits]
