"""Regression on any scale: the model learns standardised targets, and its head is scaled back in all that is saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from ..reading.findings import Example
from .formats.base import TaskFormat
from .runner import run_features
from .trainer import TaskTrainer

TRAINING_HEAD = "training_head.safetensors"
"""In a checkpoint: the standardised tensors, since undoing the scale would not give them back exactly."""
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


def resume_scale(model: PreTrainedModel) -> None:
    """Go on with a checkpoint's scale. `RegressionTrainer` then loads the head that fits it."""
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


class RegressionTrainer(TaskTrainer):
    """Its checkpoints give real values in any program, while training goes on with the standardised head."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model: Any = self.model
        stored, head = self.form.model.config.finetuning, _head(model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._weight_name, self._bias_name = names[head.weight], names.get(head.bias)
        if head.bias is None and (bias := stored.get("shifting_bias")):
            self._bias_name = next(name for name in names.values() if name.replace(".base_layer", "").endswith(bias))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """Overridden because only this method gets the whole weights, also those of a sharded model."""
        config, model = self.form.model.config, cast(Any, self.model)
        stored = config.finetuning
        if "target_scale" not in stored or not self.args.should_save:
            return super()._save(output_dir, state_dict)
        weights = dict(state_dict or model.state_dict())
        names = list(filter(None, (self._weight_name, self._bias_name)))
        standardised = {name: weights[name] for name in names}
        weights |= {name: tensor.to(torch.float32, copy=True) for name, tensor in standardised.items()}
        mean, spread = stored["target_scale"]
        bias = weights[self._bias_name] if self._bias_name else None
        _rescale_tensors(weights[self._weight_name], bias, spread, mean, is_own_bias=_head(model).bias is not None)
        config.finetuning = {"scale_in_training" if key == "target_scale" else key: stored[key] for key in stored}
        try:
            super()._save(output_dir, weights)
            config.to_json_file(Path(str(output_dir), "config.json"))  # PEFT saves none.
        finally:
            config.finetuning = stored
        save_file(standardised, Path(str(output_dir), TRAINING_HEAD))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._load_training_head(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_training_head(str(self.state.best_model_checkpoint))

    def _load_training_head(self, checkpoint: str) -> None:
        """FSDP and DeepSpeed load their own copy of the weights, which is the standardised one."""
        path = Path(checkpoint, TRAINING_HEAD)
        if path.exists() and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            for name, tensor in load_file(path).items():
                cast(Any, self.model).get_parameter(name).data.copy_(tensor)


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
