"""Regression on any scale: the model learns standardised targets, and its head is scaled back in all that is saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from .kinds.formats import Example
from .runner import TaskRunner

TRAINING_HEAD = "training_head.safetensors"
"""In a checkpoint: the standardised tensors, since undoing the scale would not give them back exactly."""
PROBED_EXAMPLES = 16
USUAL_OUTPUT = 3.0
"""A head whose outputs are no larger than this is a fine start for standardised targets."""


def standardise(runner: TaskRunner, examples: Sequence[Example]) -> None:
    """Store the targets' mean and spread in the config, and bring a saved head's outputs to their scale."""
    targets, probes = np.array([example.target for example in examples]), examples[:PROBED_EXAMPLES]
    outputs = _outputs(runner, probes)
    model, bias = runner.model, _shifting_bias(runner, probes[:1])
    mean = float(targets.mean()) if bias else 0.0
    spread = float(np.sqrt(np.mean((targets - mean) ** 2))) or 1.0
    if np.mean((outputs - targets[: len(probes)]) ** 2) < 0.8 * targets[: len(probes)].var():
        _rescale(model, 1 / spread, -mean / spread, bias)  # It knows these targets, and keeps its answers.
    elif np.abs(outputs).max() > USUAL_OUTPUT:
        factor = 1 / max(float(outputs.std()), 1.0)
        _rescale(model, factor, -factor * float(outputs.mean()), bias)
    model.config.finetuning |= {"target_scale": [mean, spread], "shifting_bias": bias}


def resume_scale(model: PreTrainedModel) -> None:
    """Go on with a checkpoint's scale. The trainer then loads the head that fits it."""
    stored = model.config.finetuning
    if "scale_in_training" in stored:
        stored["target_scale"] = stored.pop("scale_in_training")


def fold_scale(model: PreTrainedModel) -> None:
    """Make the model give real values, to whatever program loads it."""
    stored = model.config.finetuning
    if "target_scale" in stored:
        mean, spread = stored.pop("target_scale")
        _rescale(model.float(), spread, mean, stored.pop("shifting_bias"))  # 16 bits cannot tell 2001 from 2002.


def shifts_outside_the_head(model: PreTrainedModel) -> bool:
    """Whether scaling back changes a bias in the body, which an adapter's checkpoint must then hold."""
    return bool(model.config.finetuning.get("shifting_bias")) and _head(model).bias is None


@contextmanager
def saving_real_values(model: Any, state_dict: dict[str, Any] | None, folder: Path) -> Iterator[dict[str, Any]]:
    """Weights for a checkpoint, which give real values in any program. The standardised head is saved beside them."""
    config, head, stored = model.config, _head(model), model.config.finetuning
    names = {parameter: name for name, parameter in model.named_parameters()}
    weight, bias = names[head.weight], names.get(head.bias)
    if head.bias is None and (shifting := stored.get("shifting_bias")):
        bias = next(name for name in names.values() if name.replace(".base_layer", "").endswith(shifting))
    weights = dict(state_dict or model.state_dict())
    standardised = {name: weights[name] for name in (weight, bias) if name}
    weights |= {name: tensor.to(torch.float32, copy=True) for name, tensor in standardised.items()}
    mean, spread = stored["target_scale"]
    _rescale_tensors(weights[weight], weights[bias] if bias else None, spread, mean, is_own_bias=head.bias is not None)
    config.finetuning = {"scale_in_training" if key == "target_scale" else key: stored[key] for key in stored}
    try:
        yield weights
        config.to_json_file(folder / "config.json")  # PEFT saves none.
    finally:
        config.finetuning = stored
    save_file(standardised, folder / TRAINING_HEAD)


def load_training_head(model: Any, checkpoint: str) -> None:
    if (path := Path(checkpoint, TRAINING_HEAD)).exists():
        for name, tensor in load_file(path).items():
            model.get_parameter(name).data.copy_(tensor)


def _outputs(runner: TaskRunner, examples: Sequence[Example]) -> NDArray[Any]:
    runner.model.eval()
    features = [own[0] for own in runner.features(examples)]
    return np.array([float(output["logits"][0]) for output in runner.run(features, batch_size=4)])


def _head(model: PreTrainedModel) -> Any:
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]


@torch.no_grad()
def _shifting_bias(runner: TaskRunner, probe: Sequence[Example]) -> str | None:
    """The name of a bias that moves every output alike.

    Transformer-XL's head, like GPT-2's, has none. The last norm's will do or, without one, the last layer's.
    """
    model, head, before = runner.model, _head(runner.model), _outputs(runner, probe)
    biases: list[tuple[str, torch.Tensor]] = [named for named in model.named_parameters() if named[0].endswith(".bias")]
    if head.bias is not None:
        return next(name for name, weight in biases if weight is head.bias)
    step = 100 * (1 + abs(before.item()))
    for name, weight in [bias for bias in biases if bias[1].shape == head.weight[0].shape][:-3:-1]:
        original = weight.clone()
        _rescale(model, 1.0, step, name)
        moved = _outputs(runner, probe) - before
        weight.copy_(original)
        if np.allclose(moved, step, rtol=1e-4):
            return str(name)
    return None


@torch.no_grad()
def _rescale(model: PreTrainedModel, factor: float, shift: float, bias: str | None) -> None:
    """Turn the output y into factor * y + shift, or without a `bias` into factor * y."""
    head = _head(model)
    moved = head.bias if head.bias is not None else model.get_parameter(bias) if bias else None
    _rescale_tensors(head.weight, moved, factor, shift, is_own_bias=head.bias is not None)


def _rescale_tensors(
    weight: torch.Tensor, bias: torch.Tensor | None, factor: float, shift: float, is_own_bias: bool
) -> None:
    """Change a head's `weight` [1, C] in place, and its own `bias` [1] or the one [C] that is added to its input."""
    weight *= factor
    if bias is not None and is_own_bias:
        bias.mul_(factor).add_(shift)
    elif bias is not None:
        bias.add_(shift * weight[0] / weight.square().sum())
