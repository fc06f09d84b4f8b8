"""Question answering in a user's own script: the features and the decoding of `finetune`, for the plain Trainer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..loading.loaded_models import unwrapped
from ..options.declaring import Table
from ..tables.report import ReadReport
from .catalogue import task_named
from .configuring import remembered
from .kinds.answering import Answering, reads_question_first
from .kinds.formats import Outputs
from .predictions import Inputs
from .runner import TaskRunner, as_array
from .splits import TaskData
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
        model, self._task = unwrapped(model), task_named(task)
        if not isinstance(self._task, Answering):
            raise ValueError(f"The task must be squad or squad_v2, not {task!r}.")
        config = model.config
        has_trained_head = any(self._task.head in name for name in config.architectures or ())
        if config.model_type == "xlnet":
            config.question_first = has_trained_head and reads_question_first(config, tokenizer)
            if not has_trained_head:
                config.soft_answer_start = True  # The true start would give away whether there is an answer.
        stored, longest = remembered(config), remembered(config).get("longest_input", tokenizer.model_max_length)
        config.finetuning = {**(stored if has_trained_head else {}), "task": self._task.name, "longest_input": longest}
        self._runner = TaskRunner(self._task, model, tokenizer, max_length, doc_stride)
        self._runner.check_max_length(max_length)
        config.finetuning |= {"max_length": self._runner.max_length, "doc_stride": self._runner.doc_stride}

    def features(self, questions: Table, training: bool = False) -> Any:
        """A `datasets.Dataset` with a row for each window of each passage. It has labels if there are `answers`.

        Args:
            questions: A file, a DataFrame, a Dataset or a list of rows.
            training: Leave out the questions that cannot be trained on, such as one whose answer is not in its passage.
        """
        if training:
            examples = self._runner.introduce("Training data", self._data(questions).read("train")[""])
        return training_features(self._runner, examples if training else self._examples(questions))[0]

    def collate(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Trainer's `data_collator`. It pads on the right, so that no answer moves.

        Args:
            features: Some rows of `features`.
        """
        return self._runner.collate(features)

    def decode(self, questions: Table, outputs: Any) -> list[dict[str, Any]]:
        """Each question's `id`, `answer`, `start`, `end`, `score` and `no_answer_score`. No answer is the empty text.

        Args:
            questions: Those that `features` was given.
            outputs: What `Trainer.predict` returned for their features, or what `compute_metrics` is given. From your
                own loop, a dict with an array for each of the model's outputs, which has a row for each feature.
        """
        examples = self._examples(questions)
        rows = zip(examples, self._decoded(examples, outputs), strict=True)
        return [{"id": own.id} | {name: row[name] for name in row if name != "for_scoring"} for own, row in rows]

    def score(self, questions: Table, outputs: Any) -> dict[str, float]:
        """The official metrics, in percent.

        Args:
            questions: Those that `features` was given, with their `answers`.
            outputs: As for `decode`.
        """
        examples = self._examples(questions, labelled=True)
        return self._task.score(self._runner.format, examples, list(self._decoded(examples, outputs)))

    def _data(self, questions: Table) -> TaskData:
        return TaskData(self._task, files={"train": questions}, name="questions")

    def _examples(self, questions: Table, labelled: bool = False) -> list[Any]:
        inputs = Inputs(self._task, self._data(questions).sources("train")[""], ())
        if labelled or self._task.has_labels(inputs.examples(), ()):
            return self._task.with_targets(self._task.read(inputs.source, True, ReadReport()), ())
        return list(inputs.examples())

    def _decoded(self, examples: Sequence[Any], outputs: Any) -> Iterator[dict[str, Any]]:
        """The windows are made again, so that the features need not carry each token's place in the passage."""
        arrays, labels, format = self._arrays(outputs), getattr(outputs, "label_ids", None), self._runner.format
        rows, used = len(next(iter(arrays.values()))), 0
        for chunk in self._runner.chunks(examples):
            for example, windows in zip(chunk, self._runner.features(chunk), strict=True):
                own = range(used, used := used + len(windows))
                if used > rows:
                    continue
                starts = [window.inputs.get("start_positions") for window in windows]
                if labels is not None and example.target and starts != labels[0][own].tolist():
                    raise ValueError(
                        "The outputs belong to other questions, or are in another order. Trainer also shuffles its "
                        "predictions if train_sampling_strategy is group_by_length."
                    )
                yield format.decode(example, windows, [{name: arrays[name][row] for name in arrays} for row in own])
        if used != rows:
            raise ValueError(f"These questions have {used:,} features, but the outputs have {rows:,} rows.")

    def _arrays(self, outputs: Any) -> Outputs:
        names = BEAM_OUTPUTS if hasattr(self._runner.model, "answer_class") else SIMPLE_OUTPUTS
        found = getattr(outputs, "predictions", outputs)
        by_name = found if isinstance(found, Mapping) else dict(zip(names, found, strict=False))
        if not by_name.keys() >= set(names):
            raise ValueError(f"The outputs of this model's head must be {', '.join(names)}.")
        return {name: as_array(by_name[name]) for name in names}
