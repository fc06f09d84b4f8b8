"""Regression on any scale: the model learns standardised targets, and its head is scaled back at the end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from ..reading.findings import Example
from .formats.base import TaskFormat
from .runner import run_features

PROBED_EXAMPLES = 16
USUAL_OUTPUT = 3.0
"""A head whose outputs are no larger than this is a fine start for standardised targets."""


def standardise(form: TaskFormat, examples: Sequence[Example]) -> None:
    """Store the targets' mean and spread in the config, and bring a saved head's outputs to their scale."""
    targets, probes = np.array([example["labels"] for example in examples]), examples[:PROBED_EXAMPLES]
    outputs = _outputs(form, probes)
    model, bias = form.model, _shifting_bias(form, probes[:1])
    mean = float(targets.mean()) if bias else 0.0
    spread = float(np.sqrt(np.mean((targets - mean) ** 2))) or 1.0
    if np.mean((outputs - targets[: len(probes)]) ** 2) < 0.8 * targets[: len(probes)].var():
        _rescale(model, 1 / spread, -mean / spread, bias)  # It knows these targets, and keeps its answers.
    elif np.abs(outputs).max() > USUAL_OUTPUT:
        factor = 1 / max(float(outputs.std()), 1.0)
        _rescale(model, factor, -factor * float(outputs.mean()), bias)
    model.config.finetuning |= {"target_scale": [mean, spread], "shifting_bias": bias}


def fold_scale(model: PreTrainedModel) -> None:
    """Make the model give real values, to whatever program loads it."""
    stored = model.config.finetuning
    if "target_scale" in stored:
        mean, spread = stored.pop("target_scale")
        _rescale(model.float(), spread, mean, stored.pop("shifting_bias"))  # 16 bits cannot tell 2001 from 2002.


def _outputs(form: TaskFormat, examples: Sequence[Example]) -> NDArray[Any]:
    form.model.eval()
    features = [own[0] for own in form.encode(examples)]
    return np.array([float(output["logits"][0]) for output in run_features(form, features, batch_size=4)])


def _head(model: PreTrainedModel) -> Any:
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]


@torch.no_grad()
def _shifting_bias(form: TaskFormat, probe: Sequence[Example]) -> str | None:
    """The name of a bias that moves every output alike.

    Transformer-XL's head, like GPT-2's, has none. The last norm's will do or, without one, the last layer's.
    """
    model, head, before = form.model, _head(form.model), _outputs(form, probe)
    biases: list[tuple[str, torch.Tensor]] = [named for named in model.named_parameters() if named[0].endswith(".bias")]
    if head.bias is not None:
        return next(name for name, weight in biases if weight is head.bias)
    step = 100 * (1 + abs(before.item()))
    for name, weight in [bias for bias in biases if bias[1].shape == head.weight[0].shape][:-3:-1]:
        original = weight.clone()
        _rescale(model, 1.0, step, name)
        moved = _outputs(form, probe) - before
        weight.copy_(original)
        if np.allclose(moved, step, rtol=1e-4):
            return str(name)
    return None


@torch.no_grad()
def _rescale(model: PreTrainedModel, factor: float, shift: float, bias: str | None) -> None:
    """Turn the output y into factor * y + shift, or without a `bias` into factor * y."""
    head = _head(model)
    head.weight *= factor
    if head.bias is not None:
        head.bias.mul_(factor).add_(shift)
    elif bias:
        model.get_parameter(bias).add_(shift * head.weight[0] / head.weight.square().sum())
