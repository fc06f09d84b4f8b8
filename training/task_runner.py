"""Running a model over a task's examples, in training and in inference."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device
from tqdm.auto import tqdm
from transformers.trainer_pt_utils import get_length_grouped_indices

from .checkpoints import ResumingTrainer
from .formats import Feature, Outputs, TaskFormat
from .readers import Example

logger = logging.getLogger(__name__)
ENCODING_BATCH = 1000
PREDICTION_CHUNK = 4096
"""Examples are encoded, sorted by length and decoded this many at a time, which bounds the outputs in memory."""
NOT_FOR_TRAINING = ("starts", "stops", "first_tokens")
_LAYER = re.compile(r"\.(?:layer|layers|h|block)\.(\d+)\.")


def _length(feature: Feature) -> int:
    ids = feature["input_ids"]
    return max(map(len, ids)) if isinstance(ids[0], list) else len(ids)


def training_features(form: TaskFormat, examples: Sequence[Example]) -> tuple[Any, int]:
    """The features as an Arrow table, and the number of examples that were cut."""
    tables, cut = [], 0
    for first in tqdm(range(0, len(examples), ENCODING_BATCH), "Tokenizing", leave=False, disable=None):
        by_example = form.encode(examples[first : first + ENCODING_BATCH])
        cut += sum(features[0]["cut"] for features in by_example)
        rows = [
            {name: value for name, value in feature.items() if name not in NOT_FOR_TRAINING}
            | {"length": _length(feature)}
            for features in by_example
            for feature in features
        ]
        tables.append(datasets.Dataset.from_list(rows))
    warn_if_cut(cut, len(examples), form)
    return datasets.concatenate_datasets(tables), cut


def warn_if_cut(cut: int, total: int, form: TaskFormat) -> None:
    if cut:
        advice = " --long-documents reads them whole." if form.task.kind in ("classification", "regression") else ""
        logger.warning("%d of %d examples were cut to fit %d tokens.%s", cut, total, form.max_length, advice)


@torch.no_grad()
def run_features(form: TaskFormat, features: Sequence[Feature], batch_size: int, progress: Any = None) -> list[Outputs]:
    """The model's outputs for each feature. Features of like length go together."""
    if batch_size < 1:
        raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
    model = form.model
    no_cache = {"use_cache": False} if model.config.model_type in ("xlnet", "transfo-xl") else {}
    order, outputs = sorted(range(len(features)), key=lambda index: -_length(features[index])), {}
    for first in range(0, len(order), batch_size):
        chosen = order[first : first + batch_size]
        batch = send_to_device(form.collate([features[index] for index in chosen]), model.device)
        tensors = {k: v.cpu() for k, v in model(**batch, **no_cache, return_dict=True).items() if torch.is_tensor(v)}
        arrays = {
            name: (tensor.float() if tensor.is_floating_point() else tensor).numpy() for name, tensor in tensors.items()
        }
        for row, index in enumerate(chosen):
            outputs[index] = {name: array[row] if array.ndim else array for name, array in arrays.items()}
        if progress is not None:
            progress(len(chosen))
    return [outputs[index] for index in range(len(features))]


@dataclass(frozen=True)
class Predictions:
    rows: list[dict[str, Any]]
    cut: int
    loss: float | None


def predict_examples(form: TaskFormat, examples: Sequence[Example], batch_size: int) -> Predictions:
    """Each process takes a share of the examples, and all get the whole result."""
    state, was_training = PartialState(), form.model.training
    share = np.array_split(np.arange(len(examples)), state.num_processes)[state.process_index]
    results = []
    form.model.eval()
    with tqdm(total=len(share), desc="Predicting", leave=False, disable=None) as bar:
        for first in range(0, len(share), PREDICTION_CHUNK):
            chunk = [examples[index] for index in share[first : first + PREDICTION_CHUNK]]
            by_example = form.encode(chunk)
            flat = [feature for features in by_example for feature in features]
            bar.total += len(flat) - len(chunk)  # A long passage has several windows.
            outputs = iter(run_features(form, flat, batch_size, bar.update))
            for example, features in zip(chunk, by_example, strict=True):
                own = [next(outputs) for _ in features]
                losses = [float(output["loss"]) for output in own if "loss" in output]
                results.append((form.decode(example, features, own), features[0]["cut"], losses))
    form.model.train(was_training)
    results = gather_object(results)
    losses = [loss for _, _, own_losses in results for loss in own_losses]
    return Predictions(
        [row for row, _, _ in results], sum(cut for _, cut, _ in results), float(np.mean(losses)) if losses else None
    )


def score_parts(form: TaskFormat, parts: Mapping[str, Sequence[Example]], batch_size: int) -> dict[str, Any]:
    """The task's metrics. Those of a second set, such as MNLI's mismatched one, have its name in front."""
    scores: dict[str, Any] = {}
    for part, examples in parts.items():
        predicted = predict_examples(form, examples, batch_size)
        warn_if_cut(predicted.cut, len(examples), form)
        own = form.score(examples, predicted.rows) | {
            "loss": predicted.loss,
            "examples": len(examples),
            "truncated": predicted.cut,
        }
        scores |= {f"{part}_{name}".lstrip("_"): value for name, value in own.items()}
    return scores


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


class TaskTrainer(ResumingTrainer):
    """A Trainer with layer-wise learning rates, whose `eval_dataset` is a task's examples by part."""

    def __init__(self, form: TaskFormat, args: Any, layer_decay: float = 1.0, **kwargs: Any) -> None:
        if not 0 < layer_decay <= 1:
            raise ValueError(f"layer_decay must lie above 0 and at most at 1, not {layer_decay}.")
        super().__init__(form.model, args, data_collator=form.collate, processing_class=form.tokenizer, **kwargs)
        self.form, self.layer_decay = form, layer_decay

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.train_sampling_strategy != "group_by_length":
            return super()._get_train_sampler(train_dataset)
        features: Any = self.train_dataset
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return _LengthGroupedSampler(
            features["length"][:], self.args.train_batch_size * self.args.gradient_accumulation_steps, seed
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Each layer learns at `layer_decay` times the rate of the one above it, as the paper describes."""
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.layer_decay != 1:
            depths, groups = layer_depths(self.form.model), optimizer.param_groups[:]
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

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        with self.accelerator.autocast():
            scores = score_parts(self.form, eval_dataset or self.eval_dataset, self.args.per_device_eval_batch_size)  # type: ignore[arg-type]
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def layer_depths(model: Any) -> dict[Any, int]:
    """How many layers lie above each parameter. The embeddings are under the first layer, and a head is at the top."""
    layers = {name: int(found[1]) for name, _ in model.named_parameters() if (found := _LAYER.search(name))}
    count = max(layers.values(), default=-1) + 1
    return {
        parameter: count - 1 - layers[name] if name in layers else count if re.search("emb|wte|wpe", name) else 0
        for name, parameter in model.named_parameters()
    }
