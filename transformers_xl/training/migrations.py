"""Going on with a run of an earlier release. No other module asks which format a run has.

In format 1 a checkpoint had no run record. In formats 1 and 2, XLNet's projections were `nn.Linear`, and the parameters
of a layer had another order, which shows in every optimizer state.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from ..files.record import Record
from ..modeling.xlnet.model import LIVE_LAYERS, attention_modules
from ..modeling.xlnet.projections import PROJECTIONS, to_kernel, to_linear, use_linear_layers
from .checkpoints import Checkpoint
from .supported import EVERY_TRAINER, ON_TASKS

logger = logging.getLogger(__name__)
FIRST_PRESET_FIELDS = ("tokenizer", "eval_mem_len", "seq_len", "reuse_len", "num_predict", "vocab_size")
"""All that a preset's `data` could hold in format 1."""
BATCH_FIELDS = ("per_device_train_batch_size", "gradient_accumulation_steps")
FROM_PICKLE = (
    *(*BATCH_FIELDS, "max_steps", "num_train_epochs", "learning_rate", "warmup_steps", "lr_scheduler_kwargs"),
    *("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last", "lr_scheduler_type"),
    *("optim", "optim_args", "optim_target_modules", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha", "metric_for_best_model", "greater_is_better"),
    *("max_grad_norm", "bf16", "fp16", "load_best_model_at_end", "save_total_limit", "per_device_eval_batch_size"),
    *(f"{what}_{how}" for what in ("logging", "eval", "save") for how in ("strategy", "steps")),
)
"""The arguments that are taken from `training_args.bin`."""
EARLIER_ORDER = (
    *(f"rel_attn.{name}" for name in ("r_w_bias", "r_r_bias", "r_s_bias", "seg_embed", *PROJECTIONS, "layer_norm")),
    *("ff.layer_1", "ff.layer_2", "ff.layer_norm"),
)


@dataclass(frozen=True)
class Conventions:
    """How a run reads and splits its data, and what it trains. The defaults are today's.

    A run keeps those that it began with, or it would not end with the weights of a run that was never stopped.
    """

    preset_fields: tuple[str, ...] | None = None
    """If set, all that it takes from its preset's `data`."""
    only_looks_up: bool = False
    """A corpus is split at whitespace, without the rules for running text and without added tokens."""
    detects_spelling: bool = False
    """Any corpus of bytes or characters may be spelled out, and not only one for a model of enwik8 or text8."""
    keeps_data_apart: bool = True
    """Held-out files, and texts that differ only in their spelling, stay out of the training data."""
    unchecked_data: tuple[str, ...] = ()
    """The held-out data that may be a copy of the training data, since the record cannot show that it is unchanged."""
    holds_out_for_no_answer: bool = True
    """SQuAD 2.0's threshold is tuned on a part of the training data."""
    trains_shifting_bias: bool = True
    """In a regression, LoRA also trains the bias that shifts the outputs."""
    lacks_cut_share: bool = False
    """Its tokenizer does not say how much of the corpus the vocabulary leaves out, so that has to be measured."""


def upgraded(checkpoint: Checkpoint) -> tuple[Record, Conventions]:
    """The record that today's jobs would have written for this run, and the conventions that it goes on with."""
    record, settings = checkpoint.record, checkpoint.path / "tokenizer_config.json"
    if record.job is None:  # Format 1, or a trainer that ran outside a job.
        logger.warning("%s has no record of its data and options. Pass the same as before.", checkpoint.path)
        arguments, batch = _pickled_arguments(checkpoint.path)
        record = replace(record, arguments=arguments, batch=batch, kept={"only_looks_up": True})
    is_early = record.format < 3
    unchecked: tuple[str, ...] = ("test set",) if "test data" in record.data else ()
    conventions = Conventions(
        preset_fields=None if record.job else FIRST_PRESET_FIELDS,
        only_looks_up=record.kept.get("only_looks_up", is_early),
        detects_spelling=is_early,
        keeps_data_apart=not is_early,
        unchecked_data=("validation data", "test set") if is_early else unchecked,
        holds_out_for_no_answer=not is_early,
        trains_shifting_bias=not is_early,
        lacks_cut_share=settings.exists() and b'"cut_symbols":' in settings.read_bytes(),
    )
    data = {name: value for name, value in record.data.items() if name != "test data"}  # Format 3's kind of digest.
    return replace(record, given=_accepted(record.given), arguments=_accepted(record.arguments), data=data), conventions


def _accepted(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An earlier release may have stored, and ignored, a value that is refused today."""
    rules = {**EVERY_TRAINER, **ON_TASKS}
    return {name: value for name, value in arguments.items() if name not in rules or value in rules[name][0]}


class _Inert:
    """Stands in for every class in a pickle, so that reading it runs nothing."""

    def __init__(self, *values: Any) -> None:
        self.values = values


def _pickled_arguments(checkpoint: Path) -> tuple[dict[str, Any], int]:
    """The arguments in a checkpoint's `training_args.bin`, and the size of the batch over all processes."""
    path = checkpoint / "training_args.bin"
    if not path.exists():
        return {}, 0
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in names]):
        fields = vars(torch.load(path, weights_only=True))
    values = {name: fields[name] for name in FROM_PICKLE if name in fields}
    values |= {name: value.values[-1].lower() for name, value in values.items() if isinstance(value, _Inert)}  # Enums.
    processes = len(list(checkpoint.glob("rng_state_*.pth"))) or 1
    if "distributed_state" in fields:  # Only the first node's files may be here.
        processes = vars(fields["distributed_state"]).get("num_processes", processes)
    return values, math.prod(values[name] for name in BATCH_FIELDS) * processes * max(1, fields.get("_n_gpu", 1))


def fit_to_sharded_state(model: Any, record: Record) -> None:
    """FSDP and DeepSpeed match their saved tensors by name and shape, so XLNet must have the form that it had then."""
    if record.format == 2:
        for attention in attention_modules(model).values():
            use_linear_layers(attention)


def upgrade_optimizer_state(optimizer: Optimizer, *unused: object) -> None:
    """A hook before every optimizer's step, so that it also serves a user's own loop.

    `load_state_dict` matches by position and checks no shape, so a fused optimizer would crash in its next step.
    """
    if vars(optimizer).get("_checked_state") is optimizer.state:  # Loading replaces that object.
        return
    if optimizer.state:
        names = {parameter: (layer, name) for layer in LIVE_LAYERS for name, parameter in layer.named_parameters()}
        if not all(_fits(state, parameter) for parameter, state in optimizer.state.items() if parameter in names):
            _reorder(optimizer, names)
    vars(optimizer)["_checked_state"] = optimizer.state


def _fits(state: Mapping[str, object], parameter: Tensor) -> bool:
    """Only the moments of Adam and SGD are judged. The shapes of a factored or 8-bit state are its own."""
    moments = [state.get(name) for name in ("exp_avg", "exp_avg_sq", "momentum_buffer")]
    sizes = [moment for moment in moments if isinstance(moment, Tensor) and moment.is_floating_point()]
    is_factored = "exp_avg_sq_row" in state and state["exp_avg_sq_row"].shape != parameter.shape[:-1]  # type: ignore[attr-defined]
    return not is_factored and ("projector" in state or all(moment.shape == parameter.shape for moment in sizes))


def _reorder(optimizer: Optimizer, names: Mapping[Any, tuple[Any, str]]) -> None:
    """Give each parameter the state that was saved for it in format 1 or 2."""

    def earlier_place(parameter: Tensor) -> int:
        name = names[parameter][1] + "."
        return next(place for place, start in enumerate(EARLIER_ORDER) if name.startswith(start + "."))

    moved = {}
    for group in optimizer.param_groups:
        by_layer: dict[nn.Module, list[Tensor]] = {}
        for parameter in filter(names.__contains__, group["params"]):
            by_layer.setdefault(names[parameter][0], []).append(parameter)
        for parameters in by_layer.values():
            for slot, owner in zip(parameters, sorted(parameters, key=earlier_place), strict=True):
                name = names[owner][1].removeprefix("rel_attn.")
                moved[owner] = {key: _like(owner, name, value) for key, value in optimizer.state.get(slot, {}).items()}
    if not all(_fits(state, parameter) for parameter, state in moved.items()):
        raise ValueError(
            "The optimizer's loaded state does not fit XLNet's parameters. A factored state from transformers-xl 0.1 "
            "cannot be translated. Load only the weights, and start a new optimizer."
        )
    optimizer.state.update(moved)


def _like(parameter: Tensor, name: str, value: object) -> object:
    is_matrix = name in PROJECTIONS and isinstance(value, Tensor) and value.shape == to_linear(name, parameter).shape
    return to_kernel(name, value, parameter.shape[1]) if is_matrix and isinstance(value, Tensor) else value
