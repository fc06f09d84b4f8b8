"""Predicting and scoring a task's examples."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device
from numpy.typing import NDArray
from tqdm.auto import tqdm
from transformers import EvalPrediction

from ..inference.batching import chunks, token_batches
from ..reading.findings import Example
from ..runs.settings import plain
from .catalogue import WHOLE_TEXT_KINDS
from .formats.base import Feature, Outputs, TaskFormat

logger = logging.getLogger(__name__)


def feature_length(feature: Feature) -> int:
    ids = feature["input_ids"]
    return max(map(len, ids)) if isinstance(ids[0], list) else len(ids)


def _padded_tokens(feature: Feature) -> int:
    """Each option of a multiple choice is a row of its own."""
    ids = feature["input_ids"]
    return feature_length(feature) * (len(ids) if isinstance(ids[0], list) else 1)


def is_cut(features: Sequence[Feature]) -> bool:
    return any(feature["cut"] for feature in features)


def warn_if_cut(cut: int, total: int, form: TaskFormat) -> None:
    if cut:
        advice = " --long-documents reads them whole." * (form.task.kind in WHOLE_TEXT_KINDS)
        logger.warning("%d of %d examples were cut to fit %d tokens.%s", cut, total, form.max_length, advice)


@torch.no_grad()
def run_features(form: TaskFormat, features: Sequence[Feature], batch_size: int, progress: Any = None) -> list[Outputs]:
    """The model's outputs for each feature. Features of like length go together."""
    model = form.model
    no_cache = {"use_cache": False} if model.config.model_type in ("xlnet", "transfo-xl") else {}
    outputs = {}
    for chosen in token_batches(list(map(_padded_tokens, features)), batch_size):
        batch = send_to_device(form.collate([features[index] for index in chosen]), model.device)
        output = model(**batch, **no_cache, return_dict=True)
        arrays = {name: _array(value) for name, value in output.items() if torch.is_tensor(value)}
        for row, index in enumerate(chosen):
            outputs[index] = {name: array[row] if array.ndim else array for name, array in arrays.items()}
        if progress is not None:
            progress(len(chosen))
    return [outputs[index] for index in range(len(features))]


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


@dataclass(frozen=True)
class Predictions:
    rows: list[dict[str, Any]]
    truncated: list[bool]
    loss: float | None

    @property
    def cut(self) -> int:
        return sum(self.truncated)


def predict_examples(form: TaskFormat, examples: Sequence[Example], batch_size: int) -> Predictions:
    """Each process takes a share of the examples, and all get the whole result."""
    state, was_training = PartialState(), form.model.training
    share = np.array_split(np.arange(len(examples)), state.num_processes)[state.process_index]
    results = []
    form.model.eval()
    with tqdm(total=len(share), desc="Predicting", leave=False, disable=None) as bar:
        for chunk in chunks(map(examples.__getitem__, share), form.size_of):
            by_example = form.encode(chunk)
            flat = [feature for features in by_example for feature in features]
            bar.total += len(flat) - len(chunk)  # A long passage has several windows.
            outputs = iter(run_features(form, flat, batch_size, bar.update))
            for example, features in zip(chunk, by_example, strict=True):
                own = [next(outputs) for _ in features]
                pairs = zip(features, own, strict=True)
                losses = [(float(output["loss"]), _weight(feature)) for feature, output in pairs if "loss" in output]
                results.append((form.decode(example, features, own), is_cut(features), losses))
    form.model.train(was_training)
    results = gather_object(results)
    rows, cuts, losses_by_example = zip(*results, strict=True) if results else ((), (), ())
    losses = [loss for own_losses in losses_by_example for loss in own_losses]
    total = sum(weight for _, weight in losses)
    return Predictions(list(rows), list(cuts), sum(loss * weight for loss, weight in losses) / total if total else None)


def _weight(feature: Feature) -> int:
    """A feature gets its batch's mean loss. In tagging, that is a mean over words, and not over features."""
    return len(feature["tagged"]) if "tagged" in feature else 1


def best_threshold(form: TaskFormat, questions: Sequence[Example], batch_size: int) -> float:
    """The no-answer threshold with the best F1 on these questions. Without any, it is the neutral 0."""
    scores = form.score(questions, predict_examples(form, questions, batch_size).rows) if questions else {}
    return float(scores.get("best_f1_thresh", 0.0))


def metric_names(form: TaskFormat, parts: Mapping[str, Sequence[Example]]) -> list[str]:
    """The numbers that `score_parts` will give, without the user's. They depend only on the kinds of example."""
    names = []
    for part, examples in parts.items():
        by_kind = {(row.get("level"), bool(row.get("answers", {}).get("text"))): row for row in examples}
        labels = _label_set(examples[0])  # Ranking needs two rows whose labels differ.
        sample = [examples[0], *by_kind.values(), *islice((row for row in examples if _label_set(row) != labels), 1)]
        scores = form.score(sample, predict_examples(form, sample, batch_size=1).rows) | {"loss": 0.0}
        names += [f"{part}_{name}".lstrip("_") for name, value in scores.items() if not isinstance(value, list)]
    return names


def _label_set(example: Example) -> object:
    labels = example.get("labels")
    return set(labels) if isinstance(labels, list) else labels


def score_parts(form: TaskFormat, parts: Mapping[str, Sequence[Example]], batch_size: int) -> dict[str, Any]:
    """The task's metrics. Those of a second set, such as MNLI's mismatched one, have its name in front."""
    scores: dict[str, Any] = {}
    for part, examples in parts.items():
        predicted = predict_examples(form, examples, batch_size)
        warn_if_cut(predicted.cut, len(examples), form)
        own: dict[str, Any] = form.score(examples, predicted.rows)
        own |= {"loss": predicted.loss, "examples": len(examples), "truncated": predicted.cut}
        if form.compute_metrics:
            own |= _as_numbers(form.compute_metrics(EvalPrediction(*form.for_metrics(examples, predicted.rows))))
        scores |= {f"{part}_{name}".lstrip("_"): value for name, value in own.items()}
    return scores


def _as_numbers(metrics: object) -> dict[str, Any]:
    """The user's metrics as JSON holds them. Trainer allows them the prefix that it would add."""
    if not isinstance(metrics, Mapping):
        raise ValueError(f"compute_metrics must return a dict of numbers by name, not a {type(metrics).__name__}.")
    return {str(name).removeprefix("eval_"): plain(value) for name, value in metrics.items()}
