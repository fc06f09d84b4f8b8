"""The `finetune` job."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from transformers import EvalPrediction, PreTrainedConfig, TrainerCallback, TrainingArguments

from ..files.record import Record
from ..loading import adapters
from ..loading.models import check_vocabulary, load_config, load_for_training, load_tokenizer, preset_config
from ..options.declaring import PathLike, Results, Table
from ..options.presets import Preset, preset_named
from ..options.shared import RunOptions
from ..tables.files import File
from ..tables.report import ReadReport
from ..tokenization.tokenization_transfo_xl import UNITS, TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from ..training.output import PREDICTIONS
from ..training.overlap import Overlap
from ..training.run import Run, training_job
from ..training.supported import check_metric
from .catalogue import TASKS
from .configuring import prepare_config, remembered, saved_names, task_for
from .kinds.base import Task
from .long_documents import choose_pooling, note_labels_without_evidence
from .options import DataOptions, LabelOptions
from .predictions import Inputs, check_ids, write_folder
from .regression import fold_scale, resume_scale, shifts_outside_the_head, standardise
from .runner import TaskRunner, auto_class
from .splits import Part, TaskData, check_limit, hold_out
from .trainer import CheckUsersMetric, EarlyStopping, TaskTrainer, task_loss, training_features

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
LORA_RATE = 3e-4
VALIDATION_SHARE, MIN_TO_SPLIT = 0.1, 20
"""Fewer examples are split only on request."""
MIN_TO_PICK_BY = 100
"""A smaller part of the training data says too little about which checkpoint is best."""
TABLES = ("train_file", "validation_file", "test_file")
WHERE_DATA_LIES = ("data_dir", *TABLES, "dataset_name", "dataset_config_name", "encoding", "dialect")


@dataclass(kw_only=True)
class FinetuneOptions(RunOptions, DataOptions, LabelOptions):
    task: Annotated[str, f"A kind of task, or a benchmark. One of {', '.join(TASKS)}."]
    train_file: Annotated[
        Table | None, "The training data. In Python, each file may also be a DataFrame, a Dataset or a list of rows."
    ] = None
    validation_file: Annotated[Table | None, "Held-out data. It picks the best checkpoint, and is then scored."] = None
    test_file: Annotated[Table | None, "Data to predict for after training. If it has labels, it is scored too."] = None
    validation_split: Annotated[float | None, "The share to hold out, if nothing else is. By default 0.1."] = None
    tokenizer: Annotated[PathLike | None, "A saved one. For Transformer-XL, word, char or byte builds one."] = None
    qa_head: Annotated[str | None, "beam (the authors') or simple."] = None
    layer_decay: Annotated[float | None, "Each layer learns at this times the rate of the one above."] = None
    class_weights: Annotated[bool, "Weigh rare classes as much as common ones."] = False
    tune_threshold: Annotated[bool, "For multi-label, tune the threshold of 0.5 on some training data."] = False
    early_stopping_patience: Annotated[int | None, "Stop after this many evaluations without a better score."] = None
    lora: Annotated[bool, "Train only the head and LoRA adapters. They are merged into the saved model."] = False
    lora_rank: Annotated[int, "The rank of the adapters."] = 8
    max_train_samples: Annotated[int | None, "Train on only the first N examples."] = None
    callbacks: Annotated[
        Sequence[TrainerCallback | type[TrainerCallback]] | None,
        "As in Trainer. A run does not store them, so pass them again to resume it.",
    ] = None
    compute_metrics: Annotated[
        Callable[[EvalPrediction], Mapping[str, Any]] | None, "As in Trainer. Its metrics are added to the task's own."
    ] = None


@dataclass
class Splits:
    whole: Part
    """All the training data, before any of it is held out."""
    training: Part
    validation: dict[str, Part]
    share: float
    """Of the training data, if the validation data is a part of it."""
    for_threshold: list[Any] | None = None


@training_job(FinetuneOptions, (*WHERE_DATA_LIES, "max_eval_samples", "early_stopping_patience"), TABLES)
def finetune(run: Run, options: FinetuneOptions) -> Results:
    """Fine-tune any model with the matching Auto head, or train a preset from scratch."""
    model, lora = options.model, options.lora
    _check_start(options)
    recipe = run.recipe(lambda: preset_named(options.preset) if options.preset else None)
    task = task_for(options, options.task)
    data = TaskData(task, options, {name.removesuffix("_file"): getattr(options, name) for name in TABLES})
    splits = _splits(run, data, options)
    classes = task.label_names(splits.whole.examples, splits.whole.report)
    # Checkpoints have no tuned threshold, so they are compared by a score that needs none.
    task = replace(task, metric="average_precision" if options.tune_threshold else task.best_metric(classes))
    arguments = _arguments(run, task, options, splits, from_scratch=recipe is not None)
    run.check_data("training data", map(task.content, splits.training.examples))
    run.check_validation_data(task.content(row) for part in splits.validation.values() for row in part.examples)
    tokenizer = run.tokenizer(lambda: _tokenizer(options.tokenizer or model, recipe, splits.training.examples))

    def new_config() -> PreTrainedConfig:
        overrides, source = options.overrides, load_config(model) if model else None
        own = preset_config(recipe, tokenizer, overrides) if recipe else load_config(str(model), overrides)
        prepare_config(own, tokenizer, task, classes, options, source, splits.share)
        return own

    config = run.config(new_config, options.overrides)
    check_vocabulary(config, tokenizer)
    tests, labelled_tests = _test_data(run, data, saved_names(config))
    seen = _seen_in_training("validation", splits, splits.validation, run.goes_on_with("validation data"))
    seen_in_tests = _seen_in_training("test", splits, labelled_tests, bool(tests) and run.goes_on_with("test set"))
    if options.compute_metrics and not (splits.validation or labelled_tests):
        raise ValueError("compute_metrics needs validation data, or a test_file with labels.")
    if lora and run.record.run and Record.read(Path(str(model))).run == run.record.run:
        raise ValueError(f"Cannot resume from {run.checkpoint}: its base model was replaced by the merged one.")
    if type(config) not in auto_class(task)._model_mapping:
        raise ValueError(f"A {config.model_type} model has no head for the task {task.name}.")

    start = model if lora else run.checkpoint or model  # A checkpoint of adapters lacks the model under them.
    network = load_for_training(auto_class(task), start, config, new_head=True)
    runner = TaskRunner(task, network, tokenizer, options.max_length, options.doc_stride)
    runner.check_max_length(options.max_length)
    runner.checks_unknown = bool(model or options.tokenizer not in (None, *UNITS))  # Else it was made for this data.
    examples = runner.introduce("Training data", splits.training)
    held_out = {name: runner.introduce("Validation data", part) for name, part in splits.validation.items()}
    scored_tests = {name: runner.introduce("Test data", part) for name, part in labelled_tests.items()}
    for_threshold = task.with_targets(splits.for_threshold or (), saved_names(config), splits.whole.report.classes)
    for inputs in tests.values():
        inputs.check_unknown(runner)
    if lora:
        run.check_data(adapters.BASE_MODEL, adapters.frozen_weights(network))
    resume_scale(network)
    if task.name == "regression" and start == model:
        standardise(runner, examples)
    runner.show_example(examples[0])
    runner.compute_metrics = options.compute_metrics
    if options.layer_decay is None:  # Reporters log the value that is used.
        run.options["layer_decay"] = 1.0 if recipe else task.layer_decay
    trainer, cut = _trainer(run, runner, options, arguments, examples, held_out)

    validation_file = data.given.get("validation")
    results = run.train(
        trainer,
        f"{'Trained from scratch' if recipe else 'Fine-tuned'} on {task.name}.",
        base_model=model and str(model),
        dataset=options.dataset_name or (None if data.given else task.hub.get("path")),
        dataset_name=validation_file.path.name
        if isinstance(validation_file, File)
        else options.dataset_name or task.name,
    )
    results |= {"train_examples": len(examples), "train_truncated": cut}
    results |= {
        "train_skipped": splits.whole.report.total("skipped"),
        "train_mended": splits.whole.report.total("repaired"),
    }
    results |= {"skipped": sum(part.report.total("skipped") for part in splits.validation.values())}
    trained: Any = trainer.model
    runner.model = trainer.model = trained.merge_and_unload() if lora else trained
    fold_scale(runner.model)
    batch_size = arguments.per_device_eval_batch_size
    choose_pooling(runner, held_out.get("", examples), batch_size)
    note_labels_without_evidence(runner, held_out.get("", examples), batch_size)
    if splits.for_threshold is not None:
        threshold = task.best_threshold(runner.format, for_threshold, runner.predict(for_threshold, batch_size)[0])
        setattr(runner.model.config, task.threshold_field, threshold)
        results |= {"threshold": threshold} if options.tune_threshold else {}
    scores = runner.score(held_out, batch_size) | seen
    test_scores = runner.score(scored_tests, batch_size) | seen_in_tests
    trainer.report(scores, "eval")
    trainer.report(test_scores, "test")
    results |= {f"test_{name}": value for name, value in test_scores.items()}
    if tests:
        write_folder(runner, tests, batch_size, run.staging / PREDICTIONS)
    return run.finish(trainer, results, scores)


def _check_start(options: FinetuneOptions) -> None:
    if (options.preset is None) == (options.model is None):
        raise ValueError("Pass either --model, to fine-tune one, or --preset, to start from scratch.")
    if not isinstance(options.model, str | os.PathLike | None):
        raise ValueError("A run must be able to load its model again. Call save_pretrained, and pass the folder.")
    if options.lora and options.preset:
        raise ValueError("--lora adapts a trained model, so it needs --model and not --preset.")
    if not options.lora:
        options.refuse("without --lora", "lora_rank")
    check_limit(options.max_train_samples)


def _splits(run: Run, data: TaskData, options: FinetuneOptions) -> Splits:
    """A run goes on as it began. If its config names no share, it had none."""
    task, limit = data.task, options.max_train_samples
    asked = (
        remembered(load_config(run.checkpoint)).get("validation_split", 0.0)
        if run.checkpoint
        else options.validation_split
    )
    validation = data.read("validation", options.max_eval_samples, required=False)
    if validation and asked:
        raise ValueError(
            f"There is validation data in {validation[''].report.source}, so leave --validation-split out."
        )
    whole = data.read("train", limit if validation and task.labels else None)[""]
    share = VALIDATION_SHARE * (not validation and len(whole.examples) >= MIN_TO_SPLIT) if asked is None else asked
    kept, held = (
        hold_out(task, whole.examples, share, run.conventions.keeps_data_apart) if share else (whole.examples, [])
    )
    if held:
        report = ReadReport(f"{len(held):,} examples held out of {whole.report.source}", classes=whole.report.classes)
        validation = {"": Part(held[: options.max_eval_samples], report)}
    elif asked:
        raise ValueError(f"{whole.report.source} has too few different texts for a --validation-split of {share}.")
    if not validation:
        options.refuse("without validation data", "max_eval_samples")
    run.check_do_eval(bool(validation))
    kept = kept[:limit]
    for_threshold: list[Any] | None = [] if task.name == "squad_v2" else None
    if options.tune_threshold or (task.name == "squad_v2" and run.conventions.holds_out_for_no_answer):
        kept, for_threshold = task.for_threshold(kept, partial(hold_out, task, kept))
    return Splits(whole, Part(kept, whole.report), validation, share * bool(held), for_threshold)


def _arguments(
    run: Run, task: Task[Any], options: FinetuneOptions, splits: Splits, from_scratch: bool
) -> TrainingArguments:
    defaults = {**task.training, **EVERY_TASK} | ({"learning_rate": LORA_RATE} if options.lora else {})
    if from_scratch:
        defaults |= FROM_SCRATCH | {"num_train_epochs": FROM_SCRATCH_EPOCHS.get(task.name, 5)}
    if splits.validation:
        is_asked_for = bool(options.early_stopping_patience or run.given.get("metric_for_best_model"))
        is_telling = is_asked_for or not splits.share or len(splits.validation[""].examples) >= MIN_TO_PICK_BY
        defaults |= _checkpointing(task, run.given, is_telling)
    arguments = run.training_arguments(defaults)
    if options.early_stopping_patience is not None:
        if not splits.validation or arguments.eval_strategy == "no":
            raise ValueError("--early-stopping-patience needs validation data, and evaluations during training.")
        arguments.metric_for_best_model = arguments.metric_for_best_model or task.metric
    if "label_smoothing_factor" not in task.options:
        options.refuse(f"on the task {task.name}", label_smoothing_factor=arguments.label_smoothing_factor or None)
    if options.lora and arguments.push_to_hub and arguments.hub_strategy != "end":
        raise ValueError("With --lora, --hub-strategy must be end: a checkpoint has adapters, and no whole model.")
    return arguments


def _checkpointing(task: Task[Any], given: Mapping[str, object], is_telling: bool) -> dict[str, Any]:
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
    picks_best = in_step and is_telling and task.layout != "imdb"  # IMDB has only its test set to pick by.
    if picks_best or given.get("load_best_model_at_end"):
        defaults |= {"load_best_model_at_end": True, "metric_for_best_model": task.metric}
    return defaults


def _tokenizer(name: PathLike | None, recipe: Preset | None, examples: Sequence[Any]) -> Any:
    """A saved tokenizer or, for a preset, one trained on the examples."""
    if recipe is None or (name is not None and name not in UNITS):
        return load_tokenizer(str(name))
    texts = dict.fromkeys(text for example in examples for text in example.texts)
    if recipe.model_type == "xlnet":
        if name is not None:
            raise ValueError(f"--tokenizer {name} is for Transformer-XL. Name a saved one, or none to train one.")
        return XLNetTokenizer.from_text(texts, recipe.data["vocab_size"], grow=True)
    return TransfoXLTokenizer.from_text(texts, str(name or recipe.data["tokenizer"]))


def _test_data(run: Run, data: TaskData, names: list[str]) -> tuple[dict[str, Inputs], dict[str, Part]]:
    """The rows to predict for, and the same with their labels if they have any."""
    if not (run.given.get("do_predict") or "test" in data.given):
        return {}, {}
    tests = {name: Inputs(data.task, source, names) for name, source in data.sources("test").items()}
    check_ids(tests)
    rows = ((row.inputs, row.gold, row.record) for inputs in tests.values() for row in inputs.examples())
    run.check_data("test set", rows, may_change=True)
    if (run.folder / PREDICTIONS).is_file():
        raise FileExistsError(f"{run.folder / PREDICTIONS} is a file, and the predictions need a folder of that name.")
    have_labels = all(data.task.has_labels(inputs.examples(), names) for inputs in tests.values())
    return tests, data.read("test") if have_labels and not data.has_secret_labels("test") else {}


def _seen_in_training(role: str, splits: Splits, parts: Mapping[str, Part], is_settled: bool) -> dict[str, int]:
    """How many rows of each part the model is trained on. A copy of the training data is refused, unless a run is
    resumed with it.
    """

    def rows(part: Part) -> Iterator[str]:
        return ("\0".join(example.texts) for example in part.examples)

    counts, is_held_out = {}, role == "validation" and splits.share
    for name, part in parts.items():
        if not is_settled:
            Overlap(rows(splits.training if is_held_out else splits.whole), rows(part)).refuse_copy(
                part.report.source, role
            )
        counts[f"{name}_seen_in_training".lstrip("_")] = Overlap(rows(splits.training), rows(part)).rows
    return counts


def _trainer(
    run: Run,
    runner: TaskRunner,
    options: FinetuneOptions,
    arguments: TrainingArguments,
    examples: Sequence[Any],
    held_out: Mapping[str, Sequence[Any]],
) -> tuple[TaskTrainer, int]:
    """The trainer, and the number of examples that were cut."""
    is_users_metric, patience = False, options.early_stopping_patience
    if metric := arguments.metric_for_best_model:
        own_metrics = runner.metric_names(held_out)
        is_users_metric = options.compute_metrics is not None and metric.removeprefix("eval_") not in own_metrics
        if not is_users_metric:
            check_metric(arguments, own_metrics)
            run.check_direction(metric)
    features, cut = training_features(runner, examples)
    trains_biases = run.conventions.trains_shifting_bias and shifts_outside_the_head(runner.model)
    loss = task_loss(runner, examples, arguments.label_smoothing_factor, options.class_weights)
    trainer = TaskTrainer(
        runner,
        arguments,
        layer_decay=run.options["layer_decay"],
        model=adapters.with_adapters(runner.model, options.lora_rank, trains_biases) if options.lora else runner.model,
        train_dataset=features,
        eval_dataset=held_out or None,
        compute_loss_func=loss,
        callbacks=[] if patience is None else [EarlyStopping(patience)],
    )
    for callback in [*[CheckUsersMetric(trainer)] * is_users_metric, *(options.callbacks or ())]:
        trainer.add_callback(callback)
    return trainer, cut
