"""The loss of a language model on a corpus, static or dynamic."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce, send_to_device
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..inference.ranking import RANKING_METRICS, summing_ranks
from ..modeling.checks import IGNORE_INDEX
from .streams import MemoryCarrier, Streams, labels_of

MAX_LOSS = 700  # math.exp overflows a little above this.


def loss_metrics(loss: float) -> dict[str, float]:
    return {"loss": loss, "perplexity": math.exp(min(loss, MAX_LOSS)), "bits_per_token": loss / math.log(2)}


@dataclass(frozen=True)
class DynamicEvaluation:
    """Learn from each segment after scoring it (Krause et al., 2019).

    Gradients are divided by their running root mean square, and `decay` pulls the weights back to where they began.
    """

    learning_rate: float = 1e-4
    decay: float = 2e-3

    @contextmanager
    def adapting(self, model: PreTrainedModel) -> Iterator[Any]:
        """Yields the function that learns from a loss. The weights are restored afterwards."""
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        originals = [weight.detach().clone() for weight in weights]
        optimizer = torch.optim.Adam(weights, self.learning_rate, betas=(0.0, 0.999), eps=1e-5, fused=True)

        def learn(loss: Tensor | None) -> None:
            gradients = [] if loss is None else torch.autograd.grad(loss, weights, materialize_grads=True)
            for weight, gradient in zip(weights, gradients or map(torch.zeros_like, weights), strict=True):
                weight.grad = reduce(gradient.contiguous(), "sum")
            optimizer.step()
            with torch.no_grad():
                for weight, original in zip(weights, originals, strict=True):
                    weight.lerp_(original, self.decay)

        try:
            yield learn
        finally:
            optimizer.zero_grad()
            with torch.no_grad():
                for weight, original in zip(weights, originals, strict=True):
                    weight.copy_(original)


def stream_loss(
    model: Any,
    streams: Streams,
    dynamic: DynamicEvaluation | None = None,
    progress: bool = True,
    top_k: int | None = None,
) -> dict[str, float]:
    """The mean loss per scored token, with a memory of its own. With `top_k`, also the ranking metrics.

    Processes share out the lanes, or else the rows of a single lane, so their number does not change the result.
    """
    state, carrier = PartialState(), MemoryCarrier()
    totals = torch.zeros(2 + len(RANKING_METRICS), dtype=torch.float64)
    hidden_bar = None if progress and state.is_main_process else True  # None shows it on a terminal.
    was_training = model.training
    model.eval()
    with dynamic.adapting(model) if dynamic else nullcontext() as learn, torch.set_grad_enabled(bool(dynamic)):
        for step in tqdm(range(streams.steps), "Evaluating", leave=False, disable=hidden_bar):
            batch, all_tokens = _own_share(streams, step, state)
            loss = None
            if batch is not None:
                labels = labels_of(batch)
                with summing_ranks(model, labels, top_k, totals[2:]) if top_k else nullcontext():
                    loss = carrier(model, send_to_device(batch, model.device), output_logits=False).losses.sum()
                totals[:2] += torch.tensor([loss.item(), (labels != IGNORE_INDEX).sum()], dtype=torch.float64)
            if learn:
                learn(None if loss is None else loss / all_tokens)
    model.train(was_training)
    if state.num_processes > 1:
        totals = reduce(totals.to(state.device), "sum")
    total, tokens, *sums = totals.tolist()
    if not tokens:
        raise ValueError(f"{streams.corpus.name} has nothing to predict: its rows are too short.")
    unknown = {} if streams.corpus.unknown is None else {"unknown": streams.corpus.unknown}
    ranking = {f"{name}_at_{top_k}": own / tokens for name, own in zip(RANKING_METRICS, sums, strict=True) if top_k}
    return {**loss_metrics(total / tokens), **ranking, "tokens": int(tokens), **unknown}


def _own_share(streams: Streams, step: int, state: Any) -> tuple[dict[str, Any] | None, int]:
    """This process's batch, if it has any rows, and the number of labels of all processes."""
    if streams.lanes == state.num_processes:
        batch = streams[step * streams.lanes + state.process_index]
        return batch, labels_of(batch).numel() * streams.lanes
    batch, rank = streams[step], state.process_index
    by_row = [name for name, value in batch.items() if isinstance(value, Tensor) and len(value) == streams.batch_size]
    share = batch | {name: batch[name][rank :: state.num_processes] for name in by_row}
    return share if rank < streams.batch_size else None, labels_of(batch).numel()
