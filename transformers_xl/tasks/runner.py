"""Running a model on a task's examples: features, batches, predictions and scores."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import EvalPrediction, PreTrainedModel

from ..files.display import printable
from ..inference.batching import chunks, token_batches
from ..loading.loaded_models import tokenizer_for
from ..loading.models import load_trained
from ..modeling.checks import IGNORE_INDEX, HostCopy
from ..modeling.heads.classifying import pooling_of
from ..modeling.heads.losses import classification_loss
from ..modeling.plain_guard import stock_pools_padding
from ..modeling.xlnet.head_record import XLNetTaskHead, record_of
from ..quantization.quantizing import quantize
from ..tables.report import ReadReport
from ..tokenization.original_encoding import OriginalEncoder
from ..tokenization.unknown_tokens import UnknownTokens
from ..training.settings import plain
from .configuring import choose_reading, remembered, saved_names
from .kinds.base import Task
from .kinds.formats import Array, Example, Feature, Format, Outputs
from .options import LengthOptions
from .splits import Part

logger = logging.getLogger(__name__)
MIN_LENGTH, DOC_STRIDE = 8, 128
USUALLY_UNKNOWN_WORDS = 0.6
"""A vocabulary of the words in a few hundred rows knows few of a new row's, and its model still works."""
JUDGED_ROWS = 500
MAX_LINE = 600


@dataclass
class TaskRunner:
    """A model and its tokenizer, on a task. Lengths that are None are those that the model was fine-tuned with."""

    task: Task[Any]
    model: Any
    tokenizer: Any
    max_length: int | None = None
    doc_stride: int | None = None
    all_scores: bool = False
    checks_unknown: bool = True
    compute_metrics: Callable[[EvalPrediction], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        config, tokenizer, stored = self.model.config, self.tokenizer, remembered(self.model.config)
        length = stored.get("max_length", self.task.max_length) if self.max_length is None else self.max_length
        self.max_length = min(length, stored.get("longest_input", tokenizer.model_max_length))
        self.doc_stride = next(
            own for own in (self.doc_stride, stored.get("doc_stride"), DOC_STRIDE) if own is not None
        )
        if length < MIN_LENGTH:
            raise ValueError(f"The maximum length must be at least {MIN_LENGTH}, not {length}.")
        if self.doc_stride < 0:
            raise ValueError(f"doc_stride must be at least 0, not {self.doc_stride}.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token, config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
        if isinstance(self.model, XLNetTaskHead) and hasattr(self.model, "sequence_summary"):
            config.summary_skips_padding = True  # Each row gets the answer that it would get alone.

    def check_max_length(self, asked: int | None) -> None:
        if asked not in (None, self.max_length):
            raise ValueError(f"--max-length is {asked}, but this model reads at most {self.max_length} tokens.")

    @property
    def reads_windows(self) -> bool:
        return "long_documents" in self.task.options and hasattr(self.model.config, "window_len")

    @property
    def format(self) -> Format[Any, Any]:
        """As the config is now. Training changes its thresholds and its scale."""
        tokenizer, unknown = self.tokenizer, UnknownTokens.of(self.tokenizer)
        return self.task.format_for(
            self.model.config,
            tokenizer,
            tokenize=self._tokenize,
            max_length=self.max_length,
            doc_stride=self.doc_stride,
            names=saved_names(self.model.config),
            unknown=unknown._replace(usual_share=max(unknown.usual_share, USUALLY_UNKNOWN_WORDS * unknown.is_of_words)),
            has_type_ids="token_type_ids" in tokenizer.model_input_names,
            cuts_left=tokenizer.truncation_side == "left",
            original_pairs=getattr(tokenizer, "encoder_class", None) is OriginalEncoder,
            all_scores=self.all_scores,
            keeps_logits=self.compute_metrics is not None,
        )

    def _tokenize(self, inputs: list[Any], is_pretokenized: bool = False, add_special_tokens: bool = True) -> Any:
        options = {"is_split_into_words": is_pretokenized, "add_special_tokens": add_special_tokens, "verbose": False}
        return self.tokenizer(inputs, **options).encodings if inputs else []

    def chunks(self, examples: Iterable[Example]) -> Iterable[list[Example]]:
        return chunks(examples, partial(self.task.size_of, outputs=self.model.config.num_labels))

    def features(self, examples: Sequence[Example]) -> list[list[Feature]]:
        """Those of each example. If it has a target, so have their inputs."""
        by_example = (format := self.format).encode(examples)
        for example, features in zip(examples, by_example, strict=True):
            for feature in features if example.target is not None else ():
                feature.inputs.update(self.task.training_inputs(format, example, feature))
        return by_example

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Pad to the longest, on the right, so that positions need no shift. Only what the model names is passed."""
        accepted = inspect.signature(self.model.forward).parameters
        columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0] if name in accepted}
        if "labels" in columns:
            columns["labels"] = self.task.collate_labels(columns["labels"], self.model.config)
        padding = {"input_ids": self.tokenizer.pad_token_id, "labels": IGNORE_INDEX, "p_mask": 1}
        return {name: _stacked(column, padding.get(name, 0)) for name, column in columns.items()}

    @torch.no_grad()
    def run(self, features: Sequence[Feature], batch_size: int, progress: Any = None) -> list[Outputs]:
        """The model's outputs for each feature. Features of like length go together."""
        model, outputs = self.model, {}
        options = {"use_cache": False} if model.config.model_type in ("xlnet", "transfo-xl") else {}
        if "long_documents" in self.task.options and getattr(model.config, "segment_len", None):
            options["output_segments"] = True
        for chosen in token_batches([feature.inputs["input_ids"].size for feature in features], batch_size):
            batch = send_to_device(self.collate([features[index].inputs for index in chosen]), model.device)
            output = model(**batch, **options, return_dict=True)
            arrays = {name: as_array(value) for name, value in output.items() if torch.is_tensor(value)}
            for row, index in enumerate(chosen):
                outputs[index] = {name: array[row] if array.ndim else array for name, array in arrays.items()}
            if progress is not None:
                progress(len(chosen))
        return [outputs[index] for index in range(len(features))]

    def predict(self, examples: Sequence[Example], batch_size: int) -> tuple[list[Any], float | None]:
        """The predictions, and the mean loss if there are targets. Each process takes a share, and gets all."""
        state, was_training, format = PartialState(), self.model.training, self.format
        share = np.array_split(np.arange(len(examples)), state.num_processes)[state.process_index]
        predictions, losses = [], []
        self.model.eval()
        with tqdm(total=len(share), desc="Predicting", leave=False, disable=None) as bar:
            for chunk in self.chunks(map(examples.__getitem__, share)):
                by_example = self.features(chunk)
                flat = [feature for features in by_example for feature in features]
                bar.total += len(flat) - len(chunk)  # A long passage has several windows.
                outputs = self.run(flat, batch_size, bar.update)
                losses += [
                    (float(own["loss"]), one.weight) for one, own in zip(flat, outputs, strict=True) if "loss" in own
                ]
                remaining = iter(outputs)
                for example, features in zip(chunk, by_example, strict=True):
                    predictions.append(format.predict(example, features, list(islice(remaining, len(features)))))
        self.model.train(was_training)
        predictions, losses = gather_object(predictions), gather_object(losses)
        if losses and self.reads_windows:  # The model's own losses are those of single windows.
            pooling = pooling_of(self.model.config)
            return predictions, self.loss_of(examples, [row["for_pooling"][pooling] for row in predictions])
        total = sum(weight for _, weight in losses)  # Each feature has the mean loss of its batch.
        return predictions, sum(loss * weight for loss, weight in losses) / total if total else None

    def loss_of(self, examples: Sequence[Example], logits: Sequence[Array]) -> float:
        """The mean loss of whole documents, from their pooled logits."""
        format, any_feature = self.format, cast(Feature, None)  # A document's label is the same for all its features.
        labels = self.collate([self.task.training_inputs(format, own, any_feature) for own in examples])["labels"]
        return float(classification_loss(torch.from_numpy(np.stack(logits)), HostCopy(labels), self.model.config, None))

    def score(self, parts: Mapping[str, Sequence[Example]], batch_size: int) -> dict[str, Any]:
        """The task's metrics. Those of a second set, such as MNLI's mismatched one, have its name in front."""
        scores: dict[str, Any] = {}
        for part, examples in parts.items():
            predictions, loss = self.predict(examples, batch_size)
            self.warn_if_cut(cut := sum(row["truncated"] for row in predictions), len(examples))
            own = self.task.score(self.format, examples, predictions)
            own |= {"loss": loss, "examples": len(examples), "truncated": cut}
            if self.compute_metrics:
                given = EvalPrediction(*self.task.for_metrics(self.format, examples, predictions))
                own |= _as_numbers(self.compute_metrics(given))
            scores |= {f"{part}_{name}".lstrip("_"): value for name, value in own.items()}
        return scores

    def metric_names(self, parts: Mapping[str, Sequence[Example]]) -> list[str]:
        """The numbers that `score` will give, without the user's. They depend only on the kinds of example."""
        names = []
        for part, examples in parts.items():
            kinds = {(row.subset, bool(row.labels), row.target == examples[0].target): row for row in examples}
            sample = list(kinds.values())  # Ranking needs two rows whose labels differ.
            scores = self.task.score(self.format, sample, self.predict(sample, batch_size=1)[0]) | {"loss": 0.0}
            names += [f"{part}_{name}".lstrip("_") for name, own in scores.items() if not isinstance(own, (list, str))]
        return names

    def check_unknown(self, examples: Iterable[Example], count: int, name: str) -> None:
        """Stop if the tokenizer cannot read an even sample of `count` examples. A single row is only marked."""
        counts = (format := self.format).count_unknown(islice(examples, 0, None, count // JUDGED_ROWS + 1))
        if self.checks_unknown and sum(unknown > 0 for unknown, _ in counts) > 1:
            format.unknown.check(sum(unknown for unknown, _ in counts) / sum(tokens for _, tokens in counts), name)

    def warn_if_cut(self, cut: int, total: int) -> None:
        if cut:
            advice = " --long-documents reads them whole." * ("long_documents" in self.task.options)
            logger.warning("%d of %d examples were cut to fit %d tokens.%s", cut, total, self.max_length, advice)

    def introduce(self, title: str, part: Part) -> list[Any]:
        """The examples with their targets. It says what was read, so that a misreading shows before it costs time."""
        names = saved_names(self.model.config)
        examples = self.task.with_targets(part.examples, names, part.report.classes)
        self.check_unknown(examples, len(examples), part.report.source)
        say_what_was_read(title, part.report, len(examples), *self.task.describe_labels(examples, names))
        return examples

    def show_example(self, example: Example) -> None:
        for feature in self.features([example])[0][:1]:
            tokens = self.tokenizer.convert_ids_to_tokens(feature.tokens.ids.tolist())
            lines = {
                "tokens": " ".join(tokens),
                "target": self.task.show_target(self.format, example, feature.inputs, tokens),
            }
            _say("The first example, as the model sees it:", ((name, _shortened(own)) for name, own in lines.items()))


def auto_class(task: Task[Any]) -> Any:
    return getattr(transformers, f"AutoModelFor{task.head}")


def trained_runner(
    model: Any, config: Any, task: Task[Any], options: LengthOptions, int8: bool = False, tokenizer: Any = None
) -> TaskRunner:
    """For a fine-tuned model, by its name or loaded."""
    tokenizer = tokenizer_for(model, tokenizer)
    length = choose_reading(config, tokenizer, task, options, trains=False)
    if not isinstance(model, PreTrainedModel):
        loaded = load_trained(auto_class(task), model, config, int8=int8)
    elif task.head in (config.architectures or [""])[0]:
        loaded = quantize(model) if int8 else model
    else:
        raise ValueError(f"A {type(model).__name__} has no head for the task {task.name}.")
    skips_padding = record_of(loaded).get("summary_skips_padding", True) if isinstance(loaded, XLNetTaskHead) else True
    if skips_padding is not True and stock_pools_padding(vars(loaded.config), tokenizer.padding_side):
        raise ValueError(
            f"This model's tokenizer pads on the {tokenizer.padding_side}, and its head may have learned to pool that "
            "padding, so a text's answer would depend on its batch. Run it with the Auto classes, padded as in "
            "training. Or set summary_skips_padding to true in its config, to get each text's answer without padding."
        )
    runner = TaskRunner(task, loaded, tokenizer, length, options.doc_stride)
    runner.check_max_length(options.max_length)
    return runner


def say_what_was_read(title: str, report: ReadReport, count: int, *more: tuple[str, str]) -> None:
    columns = ", ".join(f"{field} from {name!r}" for field, name in report.columns.items())
    _say(f"{title}: {report.source}", [("columns", columns), ("examples", f"{count:,}"), *more, *report.notes()])


def _say(title: str, lines: Iterable[tuple[str, str]]) -> None:
    if PartialState().is_main_process and logger.isEnabledFor(logging.WARNING):  # It is silenced as warnings are.
        for line in [title, *(f"  {name:12} {text}" for name, text in lines if text)]:
            print(printable(line.replace("\n", " ")), file=sys.stderr)


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_LINE else f"{text[: MAX_LINE // 2]} … {text[-MAX_LINE // 2 :]}"


def _stacked(rows: Sequence[Any], padding: int) -> Tensor:
    """Numbers, or rows [..., T] whose last axis is padded."""
    tensors = list(map(torch.as_tensor, rows))
    if not tensors[0].ndim:
        return torch.stack(tensors)
    return pad_sequence([row.movedim(-1, 0) for row in tensors], True, padding).movedim(1, -1).contiguous()


def as_array(values: Any) -> Array:
    """NumPy has no bfloat16."""
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _as_numbers(metrics: object) -> dict[str, Any]:
    """The user's metrics as JSON holds them. Trainer allows them the prefix that it would add."""
    if not isinstance(metrics, Mapping):
        raise ValueError(f"compute_metrics must return a dict of numbers by name, not a {type(metrics).__name__}.")
    return {str(name).removeprefix("eval_"): plain(value) for name, value in metrics.items()}
