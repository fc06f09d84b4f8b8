"""The losses of the heads. All are computed in at least float32, and are finite when every label is ignored."""

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig

from ..checks import IGNORE_INDEX, HostCopy, check_ids, check_shape


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def mean_loss(losses: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None = None) -> Tensor:
    """Average over the labels that count, or over all those of an accumulated batch if Trainer counted them."""
    count = (labels != IGNORE_INDEX).sum() if num_items_in_batch is None else num_items_in_batch
    return losses.sum() / (
        count.to(losses.device).clamp(min=1).reshape(()) if isinstance(count, Tensor) else max(count, 1)
    )


def label_losses(logits: Tensor, labels: HostCopy) -> Tensor:
    """The cross-entropy [...] of logits [..., classes], zero where the label is ignored.

    A head creates the `HostCopy` before it calls its base model, which then fetches it together with the input ids.
    """
    classes = logits.shape[-1]
    check_shape("labels", labels.tensor, *logits.shape[:-1])
    check_ids("labels", labels, classes, f"there are {classes} classes", IGNORE_INDEX)
    return _cross_entropy(logits, labels.tensor)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    flat_labels = labels.flatten().to(logits.device, torch.long)
    return F.cross_entropy(precise(logits).flatten(0, -2), flat_labels, reduction="none").view(labels.shape)


def only_where(counted: Tensor | None, labels: Tensor) -> Tensor:
    """A copy of `labels` in which the others are ignored. A wrong shape is left for the loss to report."""
    if counted is None or counted.shape != labels.shape:
        return labels
    return labels.masked_fill(~counted.to(labels.device), IGNORE_INDEX)


def class_loss(logits: Tensor, labels: HostCopy, num_items_in_batch: Tensor | int | None) -> Tensor:
    """The mean cross-entropy of logits [..., classes] over the labels that count."""
    return mean_loss(label_losses(logits, labels), labels.tensor, num_items_in_batch)


def one_per_row(values: Tensor) -> Tensor:
    """Accept [B, 1] for [B]."""
    return values[:, 0] if values.dim() == 2 and values.shape[1] == 1 else values


def classification_loss(
    logits: Tensor, labels: HostCopy, config: PreTrainedConfig, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """Regression, single-label or multi-label loss for logits [B, labels], by transformers' `problem_type` rule."""
    if config.problem_type is None:
        if logits.shape[-1] == 1:
            config.problem_type = "regression"
        elif labels.tensor.dtype in (torch.long, torch.int):
            config.problem_type = "single_label_classification"
        else:
            config.problem_type = "multi_label_classification"
    if config.problem_type == "single_label_classification":
        return class_loss(logits, labels, num_items_in_batch)
    logits = one_per_row(precise(logits))
    targets = check_shape("labels", labels.tensor, *logits.shape).to(logits)
    loss = F.mse_loss if config.problem_type == "regression" else F.binary_cross_entropy_with_logits
    count = targets.numel() if num_items_in_batch is None else num_items_in_batch
    return mean_loss(loss(logits, targets, reduction="none"), targets, count)


def span_loss(start_logits: Tensor, end_logits: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The mean of the start and end losses for logits [B, T]. A position past the input's end is ignored."""

    def loss(name: str, logits: Tensor, positions: Tensor) -> Tensor:
        positions = check_shape(name, one_per_row(positions), logits.shape[0])
        if positions.is_floating_point():
            raise TypeError(f"{name} must hold integers (torch.long), not {positions.dtype}.")
        ignored = (positions >= logits.shape[1]) | (positions == IGNORE_INDEX)
        positions = positions.clamp(min=0).masked_fill(ignored, IGNORE_INDEX)
        return mean_loss(_cross_entropy(logits, positions), positions)

    start_loss = loss("start_positions", start_logits, starts)
    return (start_loss + loss("end_positions", end_logits, ends).to(start_loss.device)) / 2
