"""Training on whole documents, and choosing from held-out ones how their passages are pooled."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..modeling.heads.classifying import pool_segments
from .configuring import POOLINGS, SMOOTH, remembered
from .kinds.formats import Example, Feature
from .runner import TaskRunner

JUDGED_DOCUMENTS = 200
USUALLY, SELDOM = 0.8, 0.6
MIN_GAIN = 0.02
"""By this much the mean must lower the loss. A longer text dilutes it, so where both poolings work, `max` is safer."""
Loss = Callable[..., Tensor]
"""As Trainer's `compute_loss_func`."""


def training_pooling(config: Any) -> str | None:
    """None, unless this run reads whole documents."""
    return remembered(config).get("training_pooling")


def as_one_row(windows: Sequence[Feature]) -> dict[str, Any]:
    """A document's windows as inputs [N, T] with one label, so that a batch has all of them or none."""
    stacked = {name: np.stack([own.inputs[name] for own in windows]) for name in windows[0].inputs if name != "labels"}
    return stacked | {"labels": windows[0].inputs["labels"]}


def collate_windows(runner: TaskRunner, documents: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """A row for each window, a label for each document, and `window_counts` to match them."""
    rows = [
        {name: values[index] for name, values in document.items() if name not in ("labels", "length")}
        for document in documents
        for index in range(len(document["input_ids"]))
    ]
    labels = runner.collate([{"labels": document["labels"]} for document in documents])
    return runner.collate(rows) | labels | {"window_counts": torch.tensor([len(own["input_ids"]) for own in documents])}


def read_passages(model: Any, window_counts: Tensor | None = None, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The logits [B, N, classes] of each document's windows or segments, and their lengths [B, N] or zero."""
    if window_counts is not None:
        logits = pad_sequence(model(**inputs, return_dict=True).logits.split(window_counts.tolist()), batch_first=True)
        return logits, (torch.arange(logits.shape[1], device=window_counts.device) < window_counts[:, None]).long()
    output = model(**inputs, output_segments=True, return_dict=True)
    if "segment_logits" in output:
        return output.segment_logits, output.segment_lengths
    return output.logits[:, None], output.logits.new_ones(len(output.logits), 1)


def pooled_loss(loss: Loss, pooling: str) -> Loss:
    def of_passages(passages: tuple[Tensor, Tensor], labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        logits = _smooth_maximum(*passages) if pooling == SMOOTH else pool_segments(*passages, pooling)
        return loss({"logits": logits}, labels, num_items_in_batch)

    return of_passages


def _smooth_maximum(logits: Tensor, lengths: Tensor) -> Tensor:
    """The log of the mean of exp(logits). It is near their mean while they agree, and near the highest if not.

    So it suits both kinds of task. It also teaches every passage at first, when the highest logit is still chance.
    """
    shares = lengths / lengths.sum(dim=1, keepdim=True)
    return (logits.float() + shares.log()[..., None]).logsumexp(dim=1)


def choose_pooling(runner: TaskRunner, examples: Sequence[Example], batch_size: int) -> None:
    """Record the pooling with the lower loss, if the run is to choose one."""
    if training_pooling(runner.model.config) == SMOOTH:
        sample = Random(0).sample(examples, min(len(examples), JUDGED_DOCUMENTS))
        logits = [row["for_pooling"] for row in runner.predict(sample, batch_size)[0]]
        losses = {pooling: runner.loss_of(sample, [own[pooling] for own in logits]) for pooling in POOLINGS}
        runner.model.config.segment_pooling = "mean" if losses["mean"] < losses["max"] - MIN_GAIN else "max"


def note_labels_without_evidence(runner: TaskRunner, examples: Sequence[Example], batch_size: int) -> None:
    """Record the classes, such as `none`, on which all windows of a text agree, while they differ on other classes.

    In a short text they may agree only because they overlap, so a single prediction cannot show this.
    """
    config, agreements = runner.model.config, defaultdict[str, list[bool]](list)
    if config.problem_type == "single_label_classification" and training_pooling(config):
        longest = sorted(examples, key=lambda example: -sum(map(len, example.texts)))[: JUDGED_DOCUMENTS // 2]
        for row in runner.predict([replace(example, target=None) for example in longest], batch_size)[0]:
            agreements[row["label"]] += row["for_evidence"]
        rates = {name: fmean(flags) for name, flags in agreements.items() if flags}
        usual = [name for name, rate in rates.items() if rate >= USUALLY and min(rates.values()) < SELDOM]
        config.finetuning["without_evidence"] = sorted(usual)
