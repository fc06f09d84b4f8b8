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
from .configuring import remembered
from .kinds.formats import Example, Feature
from .runner import TaskRunner

JUDGED_DOCUMENTS = 200
Loss = Callable[..., Tensor]
"""As Trainer's `compute_loss_func`."""


def trained_poolings(config: Any) -> list[str]:
    """Those whose losses this run averages. None of them, unless it reads whole documents."""
    return list(remembered(config).get("poolings", ()))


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


def pooled_loss(loss: Loss, poolings: Sequence[str]) -> Loss:
    """The mean over the poolings. A model that is trained for both can use whichever turns out better."""

    def of_passages(passages: tuple[Tensor, Tensor], labels: Tensor, num_items_in_batch: Any = None) -> Tensor:
        losses = [loss({"logits": pool_segments(*passages, own)}, labels, num_items_in_batch) for own in poolings]
        return torch.stack(losses).mean()

    return of_passages


def choose_pooling(runner: TaskRunner, examples: Sequence[Example], batch_size: int) -> None:
    """Record the pooling with the lower loss. The highest logit wins a tie, since a longer text does not dilute it."""
    if len(poolings := trained_poolings(runner.model.config)) > 1:
        sample = Random(0).sample(examples, min(len(examples), JUDGED_DOCUMENTS))
        logits = [row["for_pooling"] for row in runner.predict(sample, batch_size)[0]]
        losses = {pooling: runner.loss_of(sample, [own[pooling] for own in logits]) for pooling in poolings}
        runner.model.config.segment_pooling = min(losses, key=lambda pooling: (losses[pooling], pooling != "max"))


def note_labels_without_evidence(runner: TaskRunner, examples: Sequence[Example], batch_size: int) -> None:
    """Record the classes, such as `none`, that seldom rest on one passage. Only long texts can show that."""
    config, has_evidence = runner.model.config, defaultdict(list)
    if config.problem_type == "single_label_classification" and trained_poolings(config):
        longest = sorted(examples, key=lambda example: -sum(map(len, example.texts)))[: JUDGED_DOCUMENTS // 2]
        for row in runner.predict([replace(example, target=None) for example in longest], batch_size)[0]:
            has_evidence[row["label"]].append(row["evidence"]["text"] is not None)
        config.finetuning["without_evidence"] = sorted(name for name, own in has_evidence.items() if fmean(own) < 0.5)
