"""Question answering in a user's own script: the features and the decoding of `finetune`, for the plain Trainer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from ..inference.batching import chunks
from ..reading.findings import Example, Reading
from ..reading.gold import has_labels
from ..reading.objects import Table
from ..reading.readers import read_examples
from ..reading.task_data import TaskData
from .catalogue import task_named
from .formats.answering import AnsweringFormat, reads_question_first
from .formats.base import Feature, Outputs, public
from .loaded_models import unwrapped
from .models import check_max_length, make_format, remembered
from .overview import say_what_was_read
from .trainer import training_features

SIMPLE_OUTPUTS = ("start_logits", "end_logits")
BEAM_OUTPUTS = ("start_top_log_probs", "start_top_index", "end_top_log_probs", "end_top_index", "cls_logits")


class SquadFormat:
    """Turns questions into a model's features, and its outputs into answers.

    Questions are SQuAD's own JSON file, or any table with `question`, `context` and perhaps `answers`. The settings
    are noted in the model's config, so that `predict` and the pipeline will read as training did.

    Args:
        model: Any model with a question-answering head, which may be XLNet's beam-search head.
        tokenizer: Its tokenizer.
        task: squad, or squad_v2 if a question may have no answer.
        max_length: Tokens in a window. By default as the model was fine-tuned, or 512.
        doc_stride: Tokens that neighbouring windows share. By default as the model was fine-tuned, or 128.
    """

    def __init__(
        self, model: Any, tokenizer: Any, task: str, max_length: int | None = None, doc_stride: int | None = None
    ) -> None:
        model, job = unwrapped(model), task_named(task)
        if job.kind != "answering":
            raise ValueError(f"The task must be squad or squad_v2, not {task!r}.")
        config = model.config
        has_trained_head = any("QuestionAnswering" in name for name in config.architectures or ())
        stored = remembered(config) if has_trained_head else {}
        length = stored.get("max_length", job.max_length) if max_length is None else max_length
        stride = stored.get("doc_stride") if doc_stride is None else doc_stride
        self._form = cast(AnsweringFormat, make_format(job, model, tokenizer, length, stride))
        check_max_length(self._form, max_length)
        self._names = BEAM_OUTPUTS if hasattr(model, "answer_class") else SIMPLE_OUTPUTS
        if config.model_type == "xlnet":
            config.question_first = has_trained_head and reads_question_first(config, tokenizer)
            if not has_trained_head:
                config.soft_answer_start = True  # The true start would give away whether there is an answer.
        longest = remembered(config).get("longest_input", tokenizer.model_max_length)
        settings = {"task": job.name, "max_length": length, "doc_stride": stride, "longest_input": longest}
        config.finetuning = {**stored, **settings}

    def features(self, questions: Table, training: bool = False) -> Any:
        """A `datasets.Dataset` with a row for each window of each passage. It has labels if there are `answers`.

        Args:
            questions: A file, a DataFrame, a Dataset or a list of rows.
            training: Leave out the questions that cannot be trained on, such as one whose answer is not in its passage.
        """
        if training:
            reading = self._data(questions).read("train")[""]
            say_what_was_read("Training data", reading, len(reading.examples))
        examples = reading.examples if training else self._examples(questions)
        return training_features(self._form, examples)[0].remove_columns("cut")

    def collate(self, features: Sequence[Feature]) -> dict[str, Tensor]:
        """Trainer's `data_collator`. It pads on the right, so that no answer moves.

        Args:
            features: Some rows of `features`.
        """
        return self._form.collate(features)

    def decode(self, questions: Table, outputs: Any) -> list[dict[str, Any]]:
        """Each question's `id`, `answer`, `start`, `end`, `score` and `no_answer_score`. No answer is the empty text.

        Args:
            questions: Those that `features` was given.
            outputs: What `Trainer.predict` returned for their features, or what `compute_metrics` is given. From your
                own loop, a dict with an array for each of the model's outputs, which has a row for each feature.
        """
        examples = self._examples(questions)
        rows = zip(examples, self._decoded(examples, outputs), strict=True)
        return [{"id": example["id"], **public(row)} for example, row in rows]

    def score(self, questions: Table, outputs: Any) -> dict[str, float]:
        """The official metrics, in percent.

        Args:
            questions: Those that `features` was given, with their `answers`.
            outputs: As for `decode`.
        """
        examples = self._examples(questions, labelled=True)
        return self._form.score(examples, list(self._decoded(examples, outputs)))

    def _data(self, questions: Table) -> TaskData:
        return TaskData(self._form.task, files={"train": questions}, names={"train": "questions"})

    def _examples(self, questions: Table, labelled: bool = False) -> list[Example]:
        task, source = self._form.task, self._data(questions).sources("train")[""]
        labelled = labelled or has_labels(task, read_examples(task, source, False, Reading()), ())
        if not (examples := list(read_examples(task, source, labelled, Reading()))):
            raise ValueError(f"{source} holds no examples.")
        return examples

    def _decoded(self, examples: Sequence[Example], outputs: Any) -> Iterator[dict[str, Any]]:
        """The windows are made again, so that the features need not carry each token's place in the passage."""
        arrays, labels = self._arrays(outputs), getattr(outputs, "label_ids", None)
        rows, used = len(arrays[self._names[0]]), 0
        for chunk in chunks(examples, self._form.size_of):
            for example, windows in zip(chunk, self._form.encode(chunk), strict=True):
                own = range(used, used := used + len(windows))
                if used > rows:
                    continue
                if labels is not None and "answers" in example:
                    _check_order(windows, labels[0][own])
                by_window = [{name: array[row] for name, array in arrays.items()} for row in own]
                yield self._form.decode(example, windows, by_window)
        if used != rows:
            raise ValueError(f"These questions have {used:,} features, but the outputs have {rows:,} rows.")

    def _arrays(self, outputs: Any) -> Outputs:
        found = getattr(outputs, "predictions", outputs)
        by_name = found if isinstance(found, Mapping) else dict(zip(self._names, found, strict=False))
        if not by_name.keys() >= set(self._names):
            raise ValueError(f"The outputs of this model's head must be {', '.join(self._names)}.")
        return {name: _array(by_name[name]) for name in self._names}


def _array(values: Any) -> Any:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _check_order(windows: Sequence[Feature], starts: Any) -> None:
    if [window["start_positions"] for window in windows] != starts.tolist():
        raise ValueError(
            "The outputs belong to other questions, or are in another order. Trainer also shuffles its predictions "
            "if train_sampling_strategy is group_by_length."
        )
