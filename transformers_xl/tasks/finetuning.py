"""The `finetune` and `evaluate --task` jobs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..reading.files import PathLike
from ..reading.labels import label_names, with_label_ids
from ..reading.readers import Example
from ..reading.task_data import TaskData
from ..runs.life_cycle import run_training, save_run, training_arguments
from ..runs.loading import check_vocabulary, load_config, load_tokenizer, preset_config
from ..runs.presets import Preset, preset_named
from ..tokenization.tokenization_transfo_xl import UNITS, TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .catalogue import Task, task_named
from .models import (
    in_saved_order,
    make_format,
    model_labels,
    new_head,
    read_in_segments,
    remember,
    set_labels,
    trained_format,
    with_columns,
)
from .prediction import write_test_predictions
from .runner import score_parts
from .trainer import TaskTrainer, training_features

EVERY_TASK = {
    "per_device_eval_batch_size": 16,
    "train_sampling_strategy": "group_by_length",
    "remove_unused_columns": False,
    "save_strategy": "epoch",
}
FROM_SCRATCH = {
    "learning_rate": 5e-4,
    "weight_decay": 0.01,
    "per_device_train_batch_size": 32,
    "gradient_accumulation_steps": 1,
}
"""A tiny preset has nothing to forget, so it learns far faster than a pretrained model may."""
FROM_SCRATCH_EPOCHS = {"sst2": 1, "mnli": 1, "qqp": 1, "qnli": 1}


def finetune(
    *,
    task: str,
    output_dir: PathLike,
    model: PathLike | None = None,
    preset: str | None = None,
    tokenizer: PathLike | None = None,
    data_dir: PathLike | None = None,
    train_file: PathLike | None = None,
    validation_file: PathLike | None = None,
    test_file: PathLike | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool = False,
    qa_head: str | None = None,
    layer_decay: float | None = None,
    max_train_samples: int | None = None,
    max_eval_samples: int | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    overwrite_output_dir: bool = False,
    **arguments: Any,
) -> dict[str, Any]:
    """Fine-tune any model with the matching Auto head, or train a preset from scratch. `arguments` are Trainer's."""
    if (preset is None) == (model is None):
        raise ValueError("Pass either --model, to fine-tune one, or --preset, to start from scratch.")
    recipe = preset_named(preset) if preset else None
    job = with_columns(task_named(task), text_column, text_pair_column, label_column)
    data = _data(job, data_dir, train=train_file, validation=validation_file, test=test_file)
    examples = data.parts("train", max_train_samples)[""]
    held_out = data.parts("validation", max_eval_samples, required=False)
    tests = data.parts("test") if arguments.get("do_predict") or test_file else {}
    defaults = _defaults(job, from_scratch=recipe is not None) | (_checkpointing(job, arguments) if held_out else {})
    trainer_arguments = training_arguments(output_dir, overwrite_output_dir, defaults, arguments)

    names = label_names(job, examples if job.labels or not max_train_samples else data.parts("train")[""])
    vocabulary = _tokenizer(tokenizer or model, recipe, examples)
    if recipe:
        config = preset_config(recipe, vocabulary, config_overrides)
    else:
        config = load_config(str(model), config_overrides)
    check_vocabulary(config, vocabulary)
    names = in_saved_order(names, config)
    set_labels(config, job, names)
    examples = with_label_ids(job, examples, names)
    held_out = {part: with_label_ids(job, rows, names) for part, rows in held_out.items()}

    length = job.max_length if max_length is None else max_length
    if long_documents:
        read_in_segments(config, job, length)
    remember(config, job, length, doc_stride)
    form = make_format(job, new_head(job, config, model, qa_head), vocabulary, length, doc_stride)
    features, cut = training_features(form, examples)
    decay = (1.0 if recipe else job.layer_decay) if layer_decay is None else layer_decay
    trainer = TaskTrainer(
        form, trainer_arguments, train_dataset=features, eval_dataset=held_out or None, layer_decay=decay
    )

    results = run_training(trainer) | {"train_examples": len(examples), "train_truncated": cut}
    batch_size = trainer_arguments.per_device_eval_batch_size
    scores = score_parts(form, held_out, batch_size, calibrate=True)
    if tests:
        results["predictions"] = write_test_predictions(form, tests, batch_size, Path(output_dir, "predictions"))
    return save_run(
        trainer,
        results,
        scores,
        f"{'Trained from scratch' if recipe else 'Fine-tuned'} on {job.name}.",
        base_model=model and str(model),
        dataset=job.hub[0] if job.hub and not data.files else None,
        dataset_name=Path(validation_file).name if validation_file else job.name,
    )


def evaluate_task(
    model: PathLike,
    task: str,
    *,
    data_dir: PathLike | None = None,
    file: PathLike | None = None,
    split: str = "validation",
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | None = None,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool | None = None,
    max_eval_samples: int | None = None,
    batch_size: int = 16,
) -> dict[str, Any]:
    """A fine-tuned model's official metrics on a task's split, or on a file."""
    config = load_config(model)
    job = with_columns(task_named(task), text_column, text_pair_column, label_column, config)
    if job.layout == "glue" and split == "test":
        raise ValueError("GLUE's test labels are secret. `predict` writes the file to submit.")
    parts = _data(job, data_dir, **{split: file}).parts(split, max_eval_samples)
    form = trained_format(model, config, job, max_length, doc_stride, long_documents)
    names = model_labels(config, job)
    if job.kind == "classification":
        set_labels(form.model.config, job, names)
    return score_parts(form, {part: with_label_ids(job, rows, names) for part, rows in parts.items()}, batch_size)


def _data(task: Task, data_dir: PathLike | None, **files: PathLike | None) -> TaskData:
    return TaskData(
        task, Path(data_dir) if data_dir else None, {split: Path(file) for split, file in files.items() if file}
    )


def _defaults(task: Task, from_scratch: bool) -> dict[str, Any]:
    defaults = task.training | EVERY_TASK
    if from_scratch:
        defaults |= FROM_SCRATCH | {"num_train_epochs": FROM_SCRATCH_EPOCHS.get(task.name, 5)}
    return defaults


def _checkpointing(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """Evaluate at every checkpoint and end with the best, unless the user's schedule leaves some unevaluated."""
    defaults: dict[str, Any] = {"eval_strategy": "epoch"}
    schedule = {name: value for name, value in given.items() if name.startswith(("eval_s", "save_s"))}
    by_steps = "eval_steps" in schedule and schedule.get("eval_strategy", "steps") == "steps"
    if by_steps and not schedule.keys() & {"save_steps", "save_strategy"}:
        defaults |= {"save_strategy": "steps", "save_steps": schedule["eval_steps"]}
        schedule |= {"save_steps": schedule["eval_steps"]}
    strategy = "steps" if "save_steps" in schedule else "epoch"
    in_step = schedule.get("eval_steps") == schedule.get("save_steps") and all(
        schedule.get(name) in (None, strategy) for name in ("eval_strategy", "save_strategy")
    )
    picks_best = in_step and task.name != "imdb"  # IMDB has only its test set to pick by.
    if picks_best or given.get("load_best_model_at_end"):
        defaults |= {"load_best_model_at_end": True, "metric_for_best_model": task.metric}
    return defaults


def _tokenizer(name: PathLike | None, recipe: Preset | None, examples: Sequence[Example]) -> Any:
    """A saved tokenizer or, for a preset, one trained on the examples."""
    if recipe is None or (name is not None and name not in UNITS):
        return load_tokenizer(str(name))
    fields = ("text", "text_pair", "question", "context", "words", "options")
    values = (example[field] for example in examples for field in fields if field in example)
    texts = dict.fromkeys(value if isinstance(value, str) else " ".join(value) for value in values)
    if recipe.model_type == "xlnet":
        if name is not None:
            raise ValueError(f"--tokenizer {name} is for Transformer-XL. Name a saved one, or none to train one.")
        return XLNetTokenizer.from_text(texts, recipe.data["vocab_size"])
    return TransfoXLTokenizer.from_text(texts, str(name or recipe.data["tokenizer"]))
