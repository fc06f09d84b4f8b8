"""Two ways to get more from a training run: Muon, and an average of the weights."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)
IN_LAYER = re.compile(r"transformer\.(layers?|h)\.")
"""The layers of Transformer-XL, XLNet and GPT-2."""
MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """Matrices [N, A, B] with each singular value moved to about 1 by Newton-Schulz steps (Jordan et al., 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    fast_in_bfloat16 = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    x = nn.functional.normalize(matrices.float(), dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
    x = x.bfloat16() if fast_in_bfloat16 else x
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Muon for the matrices of a model's layers, and AdamW, by Trainer's arguments, for all other weights.

    It steps as `torch.optim.Muon` does, but on all matrices of one shape at once, and in float32 on a CPU.
    """

    def __init__(self, model: Any, arguments: TrainingArguments, learning_rate: float) -> None:
        decayed: dict[str, Any] = {"params": []}
        undecayed: dict[str, Any] = {"params": [], "weight_decay": 0.0}
        matrices: dict[str, Any] = {"params": [], "lr": learning_rate, "muon": True}
        for name, weight in model.named_parameters():
            is_matrix = weight.ndim == 2 and "bias" not in name
            (undecayed if not is_matrix else matrices if IN_LAYER.match(name) else decayed)["params"].append(weight)
        adam = {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon, "fused": True}
        shared = {"lr": arguments.learning_rate, "weight_decay": arguments.weight_decay, "muon": False}
        super().__init__([decayed, undecayed, matrices], adam | shared)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not group["muon"]:
                self._adamw(weights, group)
                continue
            by_shape = defaultdict(list)
            for weight in weights:
                by_shape[weight.shape].append(weight)
            for matrices in by_shape.values():
                self._muon(matrices, group["lr"], group["weight_decay"])

    def _kept(self, name: str, weights: list[Any]) -> list[Tensor]:
        """One kind of state for each weight, which starts at zero."""
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = weight.new_zeros(()).float() if name == "step" else torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def _muon(self, weights: list[Any], rate: float, weight_decay: float) -> None:
        gradients, momenta = [weight.grad for weight in weights], self._kept("momentum_buffer", weights)
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        updates = orthogonalised(torch.stack(gradients).lerp_(torch.stack(momenta), MOMENTUM))
        rows, columns = weights[0].shape
        torch._foreach_mul_(weights, 1 - rate * weight_decay)
        torch._foreach_add_(weights, updates.contiguous().unbind(), alpha=-rate * math.sqrt(max(1, rows / columns)))

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        means, squares, steps = (self._kept(name, weights) for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, [weight.grad for weight in weights], means, squares, [], steps, **settings)


class WeightAveraging(TrainerCallback):
    """Ends training with the mean of the weights over the last `share` of its steps (Merity et al., 2017).

    The mean is kept in the optimizer's state, so a checkpoint holds it beside the weights that go on learning.
    """

    def __init__(self, share: float) -> None:
        self.share = share

    def _is_in_window(self, step: int, state: TrainerState) -> bool:
        return state.max_steps - step < self.share * state.max_steps

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        """A run that is resumed with another length has another window, and the stored mean cannot be taken apart."""
        means = [kept for kept in parts["optimizer"].state.values() if "average" in kept]
        stored = max((kept["averaged_steps"] for kept in means), default=0)
        wanted = sum(self._is_in_window(step, state) for step in range(1, state.global_step + 1))
        if wanted not in (0, stored):
            steps = stored + state.max_steps - state.global_step
            share = round(max(steps - 0.5, 0) / state.max_steps, len(str(state.max_steps)) + 1)
            raise ValueError(
                f"--average-last {self.share} of {state.max_steps} steps needs the mean of the last {wanted} steps up "
                f"to the checkpoint, which holds that of {stored}. Pass --average-last {share} to average the last "
                f"{steps} steps, or train so long that the window begins after step {state.global_step}."
            )
        for kept in () if wanted else means:
            del kept["average"]

    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if not self._is_in_window(state.global_step, state):
            return
        for weight, kept in parts["optimizer"].state.items():
            if "average" in kept:
                kept["averaged_steps"] += 1
                kept["average"].lerp_(weight, 1 / kept["averaged_steps"])
            elif kept:
                kept.update(average=weight.clone(), averaged_steps=1)

    @torch.no_grad()
    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        for weight, kept in parts["optimizer"].state.items():
            if "average" in kept and state.global_step >= state.max_steps:
                weight.copy_(kept["average"])


def equip(trainer: Trainer, recipe: Mapping[str, Any], rate: float | None, share: float | None) -> None:
    """Add Muon and averaging, as given or else as the recipe has them. The recipe's give way to other options."""
    if (rate or 0) < 0 or not 0 <= (share or 0) <= 1:
        raise ValueError("--muon-learning-rate must not be negative, and --average-last must lie between 0 and 1.")
    arguments = trainer.args

    def chosen(name: str, given: float | None, obstacles: dict[str, bool]) -> float:
        value: float = recipe.get(name, 0) if given is None else given
        obstacles |= {"DeepSpeed": trainer.is_deepspeed_enabled}
        if not value or not any(obstacles.values()):
            return value
        message = f"--{name.replace('_', '-')} does not go with {next(filter(obstacles.get, obstacles))}"
        if given:
            raise ValueError(f"{message}.")
        logger.warning("The preset's %s, so it is left out.", message)
        return 0

    other_optimizer = not arguments.optim.startswith("adamw_torch")
    if rate := chosen("muon_learning_rate", rate, {"FSDP": trainer.is_fsdp_enabled, "this --optim": other_optimizer}):
        trainer.optimizer = Muon(trainer.model, arguments, rate)
    share = chosen("average_last", share, {"--load-best-model-at-end": arguments.load_best_model_at_end})
    if not trainer.is_deepspeed_enabled:  # With a share of 0, it drops the mean that a checkpoint holds.
        trainer.add_callback(WeightAveraging(share))
