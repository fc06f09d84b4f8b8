"""Training on a task: its features and their order, a rate for each layer, class weights, and when to stop."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers import PreTrainedModel, TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices

from ..modeling.checks import IGNORE_INDEX, HostCopy
from ..modeling.heads.losses import classification_loss
from ..training.supported import ON_TASKS, check_metric
from ..training.trainer import BaseTrainer
from .kinds.base import class_counts
from .kinds.formats import Example
from .long_documents import (
    Loss,
    as_one_row,
    choose_pooling,
    collate_windows,
    pooled_loss,
    read_passages,
    training_pooling,
)
from .regression import load_training_head, saving_real_values
from .runner import TaskRunner

_LAYER = re.compile(r"\.(?:layer|layers|h|block)\.(\d+)\.")


def training_features(runner: TaskRunner, examples: Sequence[Example]) -> tuple[Any, int]:
    """The features as an Arrow table, and the number of examples that were cut."""
    tables, cut = [], 0
    for chunk in runner.chunks(tqdm(examples, "Tokenizing", leave=False, disable=None)):
        by_example = runner.features(chunk)
        cut += sum(any(feature.is_cut for feature in features) for features in by_example)
        rows = [feature.inputs for features in by_example for feature in features]
        rows = list(map(as_one_row, by_example)) if runner.reads_windows else rows
        tables.append(datasets.Dataset.from_list([row | {"length": row["input_ids"].shape[-1]} for row in rows]))
    runner.warn_if_cut(cut, len(examples))
    return datasets.concatenate_datasets(tables), cut


class _LengthGroupedSampler(torch.utils.data.Sampler[int]):
    """Like Trainer's, but seeded by the epoch, so that a resumed run sees the same order."""

    def __init__(self, lengths: list[int], batch_size: int, seed: int) -> None:
        self.lengths, self.batch_size, self.seed, self.epoch = lengths, batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        yield from (get_length_grouped_indices(self.lengths, self.batch_size, generator=generator))


def task_loss(runner: TaskRunner, examples: Sequence[Example], smoothing: float, balances: bool) -> Loss | None:
    """None if the model's own loss will do."""
    config, pooling = runner.model.config, training_pooling(runner.model.config)
    if not (balances or pooling):
        return None
    weights = _class_weights(runner, examples) if balances else None

    def loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
        logits, own = outputs["logits"].float(), None if weights is None else weights.to(labels.device)
        if runner.task.problem_type == "regression":
            return classification_loss(logits, HostCopy(labels), config, num_items_in_batch)
        if runner.task.problem_type == "multi_label_classification":
            total = F.binary_cross_entropy_with_logits(logits, labels, pos_weight=own, reduction="sum")
        else:
            logits, labels = logits.flatten(0, -2), labels.flatten()
            total = F.cross_entropy(logits, labels, own, reduction="sum", label_smoothing=smoothing)
        return total / ((labels != IGNORE_INDEX).sum() if num_items_in_batch is None else num_items_in_batch)

    return pooled_loss(loss, pooling) if pooling else loss


def _class_weights(runner: TaskRunner, examples: Sequence[Example]) -> torch.Tensor:
    """With these, every class weighs the same. With several labels, each one's presence weighs as its absence."""
    counted = class_counts(examples)
    counts = torch.tensor([counted[index] for index in range(runner.model.config.num_labels)])
    is_multi_label = runner.task.problem_type == "multi_label_classification"
    share = (len(examples) - counts).clamp(min=1) if is_multi_label else counts.sum() / len(counted)
    return torch.where(counts > 0, share / counts, 1.0)


class EarlyStopping(TrainerCallback):
    """Stops once the best evaluation lies `patience` back. It counts in the run's log, which a resume restores."""

    def __init__(self, patience: int) -> None:
        if patience < 1:
            raise ValueError(f"--early-stopping-patience must be at least 1, not {patience}.")
        self.patience = patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        scores = [entry[name] * (1 if args.greater_is_better else -1) for entry in state.log_history if name in entry]
        if scores and len(scores) - 1 - scores.index(max(scores)) >= self.patience:
            control.should_training_stop = True

    on_train_begin = on_evaluate


class TaskTrainer(BaseTrainer):
    """A Trainer with layer-wise learning rates, whose `eval_dataset` is a task's examples by part."""

    unsupported = ON_TASKS

    def __init__(self, runner: TaskRunner, args: TrainingArguments, layer_decay: float = 1.0, **kwargs: Any) -> None:
        if not 0 < layer_decay <= 1:
            raise ValueError(f"layer_decay must lie above 0 and at most at 1, not {layer_decay}.")
        kwargs.setdefault("model", runner.model)  # With adapters, it is PEFT's wrapper.
        collate = partial(collate_windows, runner) if runner.reads_windows else runner.collate
        super().__init__(args=args, data_collator=collate, processing_class=runner.tokenizer, **kwargs)
        self.runner, self.layer_decay = runner, layer_decay
        plugin = self.accelerator.state.deepspeed_plugin
        shards_weights = self.is_fsdp_enabled or (plugin and plugin.zero_stage == 3)
        if shards_weights and getattr(runner.model.config, "segment_len", None):
            raise ValueError(
                "--long-documents does not go with FSDP or ZeRO 3: each process needs its own number of segments, and "
                "they would wait for each other without end. Use torchrun alone, or ZeRO 2."
            )
        if layer_decay != 1 and plugin and "optimizer" in plugin.deepspeed_config:
            raise ValueError(
                "DeepSpeed's own optimizer has one rate. Remove it from its config, or use --layer-decay 1."
            )

    def compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        read: Any = partial(read_passages, model) if training_pooling(self.runner.model.config) else model
        return super().compute_loss(read, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.train_sampling_strategy != "group_by_length":
            return super()._get_train_sampler(train_dataset)
        features: Any = self.train_dataset
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        batch_size = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return _LengthGroupedSampler(features["length"][:], batch_size, seed)

    def create_optimizer(self, *args: object, **kwargs: object) -> Any:
        """Each layer learns at `layer_decay` times the rate of the one above it, as the paper describes."""
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.layer_decay != 1:
            depths, groups = layer_depths(self.runner.model), optimizer.param_groups[:]
            optimizer.param_groups.clear()
            for group in groups:
                by_depth = defaultdict(list)
                for parameter in group["params"]:
                    by_depth[depths.get(parameter, 0)].append(parameter)
                for depth, parameters in sorted(by_depth.items()):
                    optimizer.add_param_group(
                        {**group, "params": parameters, "lr": group["lr"] * self.layer_decay**depth}
                    )
        return optimizer

    def scores(self, parts: Any = None) -> dict[str, Any]:
        """The scores on `parts` or on the validation data. Nothing is logged, and no callback is called."""
        model: Any = self.model  # Under FSDP or DeepSpeed it is a copy, and with adapters PEFT's wrapper.
        runner = replace(self.runner, model=model.get_base_model() if hasattr(model, "get_base_model") else model)
        held_out: Any = self.eval_dataset
        with self.accelerator.autocast():
            if held_out:  # The next checkpoint stores the choice.
                choose_pooling(runner, held_out[""], self.args.per_device_eval_batch_size)
            return runner.score(parts or held_out, self.args.per_device_eval_batch_size)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: object = None, metric_key_prefix: str = "eval") -> Any:
        metrics = _as_metrics(self.scores(eval_dataset), metric_key_prefix)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        """Of two evaluations with the same score, Trainer keeps the earlier. The one with the lower loss is better."""
        state, name = self.state, "eval_" + str(self.args.metric_for_best_model).removeprefix("eval_")
        best = [entry for entry in state.log_history if entry["step"] == state.best_global_step and name in entry]
        if best and metrics[name] == state.best_metric and metrics["eval_loss"] < best[0]["eval_loss"]:
            state.best_metric = None
        return super()._determine_best_metric(metrics, trial)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """Overridden because only this method gets the whole weights, also those of a sharded model."""
        if "target_scale" not in self.runner.model.config.finetuning or not self.args.should_save:
            return super()._save(output_dir, state_dict)
        with saving_real_values(self.model, state_dict, Path(output_dir or self.folder)) as weights:
            super()._save(output_dir, weights)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        if not self.is_sharded:  # An engine loads its own copy of the weights, which is the standardised one.
            load_training_head(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if not self.is_sharded:
            load_training_head(self.model, str(self.state.best_model_checkpoint))

    def report(self, scores: Mapping[str, Any], prefix: str) -> None:
        """Give reporters the saved model's scores. It may be an earlier step's, so they stay out of the loss curve."""
        if scores:
            self.callback_handler.on_log(self.args, self.state, self.control, _as_metrics(scores, prefix))


class CheckUsersMetric(TrainerCallback):
    """Only a call shows which names `compute_metrics` returns. At the start of training, the model is on its device."""

    def __init__(self, trainer: TaskTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, *_: object, **__: object) -> None:
        check_metric(args, [name for name, value in self.trainer.scores().items() if isinstance(value, (int, float))])


def _as_metrics(scores: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in scores.items() if not isinstance(value, (list, dict, str))}


def layer_depths(model: PreTrainedModel) -> dict[Any, int]:
    """How many layers lie above each parameter. The embeddings are under the first layer, and a head is at the top."""
    layers = {name: int(found[1]) for name, _ in model.named_parameters() if (found := _LAYER.search(name))}
    count = max(layers.values(), default=-1) + 1
    return {
        parameter: count - 1 - layers[name] if name in layers else count if re.search("emb|wte|wpe", name) else 0
        for name, parameter in model.named_parameters()
    }
