"""The `finetune` job."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from transformers import EvalPrediction, PreTrainedConfig, TrainerCallback

from ..reading.files import File, PathLike
from ..reading.findings import Example, Reading
from ..reading.gold import has_labels
from ..reading.labels import label_names, with_label_ids
from ..reading.objects import Table
from ..reading.task_data import TaskData, check_limit
from ..runs.loading import check_vocabulary, load_config, load_tokenizer, preset_config
from ..runs.output import PREDICTIONS
from ..runs.presets import Preset, preset_named
from ..runs.record import Record
from ..runs.run import Run, training_job
from ..runs.supported import check_metric
from ..tokenization.tokenization_transfo_xl import UNITS, TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from . import adapters, holding_out, models
from .catalogue import Task, task_named
from .formats.tagging import are_bare_ids
from .formats.texts import MultiLabelFormat
from .inputs import Inputs
from .overview import say_what_was_labelled, show_first_example
from .prediction_files import check_ids, write_test_predictions
from .runner import best_threshold, metric_names, predict_examples, score_parts
from .targets import RegressionTrainer, fold_scale, resume_scale, shifts_outside_the_head, standardise
from .trainer import CheckUsersMetric, EarlyStopping, TaskTrainer, balanced_loss, training_features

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
LORA_RATE, DEFAULT_LORA_RANK = 3e-4, 8
MIN_TO_PICK_BY = 100
"""A smaller part of the training data says too little about which checkpoint is best."""
TABLES = ("train_file", "validation_file", "test_file")
WHERE_DATA_LIES = ("data_dir", *TABLES, "dataset_name", "dataset_config_name")


@training_job(
    may_change=(*WHERE_DATA_LIES, "encoding", "dialect", "max_eval_samples", "early_stopping_patience"), tables=TABLES
)
def finetune(
    run: Run,
    /,
    *,
    task: str,
    output_dir: PathLike,
    model: PathLike | None = None,
    preset: str | None = None,
    tokenizer: PathLike | None = None,
    data_dir: PathLike | None = None,
    train_file: Table | None = None,
    validation_file: Table | None = None,
    test_file: Table | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    validation_split: float | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    dialect: str | None = None,
    labels: list[str] | None = None,
    label_separator: str | None = None,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool | None = None,
    qa_head: str | None = None,
    layer_decay: float | None = None,
    class_weights: bool = False,
    tune_threshold: bool = False,
    early_stopping_patience: int | None = None,
    lora: bool = False,
    lora_rank: int = DEFAULT_LORA_RANK,
    max_train_samples: int | None = None,
    max_eval_samples: int | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None = None,
    compute_metrics: Callable[[EvalPrediction], Mapping[str, Any]] | None = None,
    public: bool = False,
    overwrite_output_dir: bool = False,
    **arguments: object,
) -> dict[str, Any]:
    """Fine-tune any model with the matching Auto head, or train a preset from scratch.

    Args:
        task: classification, multi-label, regression, token-classification, multiple-choice, or a benchmark: cola,
            sst2, mrpc, stsb, qqp, mnli, qnli, rte, wnli, squad, squad_v2, race, wnut17, imdb.
        output_dir: Where to write the model.
        model: A model folder or Hub id.
        preset: Start from scratch instead, as with xlnet-tiny or transfo-xl-tiny.
        tokenizer: A saved tokenizer. For Transformer-XL, word, char or byte builds one.
        data_dir: A benchmark in its own layout, in place of the Hub's.
        train_file: The training data. In Python, each file may also be a DataFrame, a Dataset or a list of rows.
        validation_file: Held-out data. It picks the best checkpoint, and is scored after training.
        test_file: Data to predict for after training. If it has labels, it is scored too.
        dataset_name: A Hub data set, in place of the files.
        dataset_config_name: Its configuration.
        validation_split: The share to hold out, if nothing else is. By default 0.1.
        text_column: The text's or words' column, by name or number from 1.
        text_pair_column: The column with a second text.
        label_column: The column with the label or the tags. For multi-label, repeat it to name a 0/1 column for
            each class.
        header: Whether there is a header, if the file leaves that open.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        labels: All classes, in the order of their ids. They name a file's class ids.
        label_separator: What parts the labels in a cell. By default a comma, semicolon or bar.
        max_length: Tokens in an input, a window or a segment.
        doc_stride: Tokens that neighbouring windows share.
        long_documents: Read whole texts, in segments, with memory. By default, if the model does.
        qa_head: beam (the authors') or simple.
        layer_decay: Each layer learns at this times the rate of the one above.
        class_weights: Weigh rare classes as much as common ones.
        tune_threshold: For multi-label, tune the threshold of 0.5 on a part of the training data.
        early_stopping_patience: Stop after this many evaluations without a better score.
        lora: Train only the head and LoRA adapters. They are merged into the saved model.
        lora_rank: The rank of the adapters.
        max_train_samples: Train on only the first N examples.
        max_eval_samples: Validate on only the first N examples.
        config_overrides: Changes to the config, as in n_layer=4,dropout=0.2.
        callbacks: As in Trainer. A run does not store them, so pass them again to resume it.
        compute_metrics: As in Trainer. Its metrics are added to the task's own.
        public: With --push-to-hub, make a new repository public. By default it is private.
        overwrite_output_dir: Replace an earlier run in the output folder.
        arguments: Any of `TrainingArguments`.
    """
    if (preset is None) == (model is None):
        raise ValueError("Pass either --model, to fine-tune one, or --preset, to start from scratch.")
    if not isinstance(model, str | os.PathLike | None):
        raise ValueError("A run must be able to load its model again. Call save_pretrained, and pass the folder.")
    if lora and preset:
        raise ValueError("--lora adapts a trained model, so it needs --model and not --preset.")
    recipe = run.recipe(lambda: preset_named(preset) if preset else None)
    columns = (text_column, text_pair_column, label_column)
    job = models.with_columns(task_named(task), *columns, header=header, labels=labels, separator=label_separator)
    files = {"train": train_file, "validation": validation_file, "test": test_file}
    data = TaskData(job, data_dir, files, dataset_name, dataset_config_name, encoding, dialect)
    # A run goes on as it began. If its config names no split, it had none.
    began = models.remembered(load_config(run.checkpoint)) if run.checkpoint else None
    share = validation_split if began is None else began.get("validation_split", 0.0)
    whole, training, validation, share = _splits(data, share, max_train_samples, max_eval_samples, run.is_new_format)
    for_threshold: list[Example] = []
    run.refuse_unused(f"on the task {job.name}", **models.unused_options(job, run.options))
    if tune_threshold:  # Checkpoints have no tuned threshold, so they are compared by a score that needs none.
        job = replace(job, metric="average_precision")
    if tune_threshold or (job.name == "squad_v2" and run.is_new_format):
        kept, for_threshold = holding_out.hold_out_for_threshold(job, training.examples)
        training = replace(training, examples=kept)
    if job.kind == "tagging" and are_bare_ids(label_names(job, whole)):
        job = replace(job, metric="accuracy")
    if not lora:
        run.refuse_unused("without --lora", lora_rank=lora_rank != DEFAULT_LORA_RANK)
    if not validation:
        run.refuse_unused("without validation data", max_eval_samples=max_eval_samples)
    run.check_do_eval(bool(validation))

    defaults = _defaults(job, from_scratch=recipe is not None) | ({"learning_rate": LORA_RATE} if lora else {})
    if validation:
        is_asked_for = bool(early_stopping_patience or arguments.get("metric_for_best_model"))
        is_telling = is_asked_for or not share or len(validation[""].examples) >= MIN_TO_PICK_BY
        defaults |= _checkpointing(job, arguments, is_telling)
    trainer_arguments = run.training_arguments(defaults)
    if early_stopping_patience is not None:
        if not validation or trainer_arguments.eval_strategy == "no":
            raise ValueError("--early-stopping-patience needs validation data, and evaluations during training.")
        if trainer_arguments.metric_for_best_model is None:
            trainer_arguments.metric_for_best_model = job.metric
    if job.kind in ("regression", "multi-label", "answering"):
        smoothing = trainer_arguments.label_smoothing_factor or None
        run.refuse_unused(f"on the task {job.name}", label_smoothing_factor=smoothing)
    if lora and trainer_arguments.push_to_hub and trainer_arguments.hub_strategy != "end":
        raise ValueError("With --lora, --hub-strategy must be end: a checkpoint has adapters, and no whole model.")
    run.check_data("training data", _content([training]))
    run.check_validation_data(_content(validation.values()))
    vocabulary = run.tokenizer(lambda: _tokenizer(tokenizer or model, recipe, training.examples))

    def new_config() -> PreTrainedConfig:
        if recipe:
            own = preset_config(recipe, vocabulary, config_overrides)
        else:
            own = load_config(str(model), config_overrides)
        models.set_labels(own, job, models.in_saved_order(job, label_names(job, whole), own))
        length = models.choose_length(own, job, max_length, long_documents)
        models.remember(own, job, max_length=length, doc_stride=doc_stride, validation_split=share)
        models.fit_to_plain_transformers(job, own, vocabulary, load_config(model) if model else None)
        return own

    config = run.config(new_config, config_overrides)
    check_vocabulary(config, vocabulary)
    names = models.saved_names(config)
    examples = with_label_ids(job, training, names)
    held_out = {part: with_label_ids(job, reading, names) for part, reading in validation.items()}
    sources = data.sources("test") if arguments.get("do_predict") or "test" in data.given else {}
    tests = {part: Inputs(job, source, names) for part, source in sources.items()}
    labelled_tests = _labelled(data, tests)
    scored_tests = {part: with_label_ids(job, reading, names) for part, reading in labelled_tests.items()}
    if tests:
        check_ids(tests)
        rows_to_predict = (row | {"place": None} for inputs in tests.values() for row in inputs.examples())
        run.check_data("test data", rows_to_predict, may_change=True)
    if not (held_out or scored_tests) and compute_metrics:
        raise ValueError("compute_metrics needs validation data, or a test_file with labels.")
    for_threshold = with_label_ids(job, replace(training, examples=for_threshold), names)
    if tests and (run.folder / PREDICTIONS).is_file():
        raise FileExistsError(f"{run.folder / PREDICTIONS} is a file, and the predictions need a folder of that name.")
    if lora and run.record.run and Record.read(Path(str(model))).run == run.record.run:
        raise ValueError(f"Cannot resume from {run.checkpoint}: its base model was replaced by the merged one.")

    start = model if lora else run.checkpoint or model  # A checkpoint of adapters lacks the model under them.
    length = max_length or models.remembered(config).get("max_length", job.max_length)
    form = models.make_format(job, models.new_head(job, config, start, qa_head), vocabulary, length, doc_stride)
    models.check_max_length(form, max_length)
    if lora:
        run.check_data(adapters.BASE_MODEL, adapters.frozen_weights(form.model))
    resume_scale(form.model)
    if job.name == "regression" and start == model:
        standardise(form, examples)
    say_what_was_labelled("Training data", training, examples, form)
    for part, rows in held_out.items():
        say_what_was_labelled("Validation data", validation[part], rows, form)
    for part, rows in scored_tests.items():
        say_what_was_labelled("Test data", labelled_tests[part], rows, form)
    show_first_example(form, examples)
    form.compute_metrics, is_users_metric = compute_metrics, False
    if metric := trainer_arguments.metric_for_best_model:
        own_metrics = metric_names(form, held_out)
        is_users_metric = compute_metrics is not None and metric.removeprefix("eval_") not in own_metrics
        if not is_users_metric:
            check_metric(trainer_arguments, own_metrics)
            run.check_direction(metric)
    features, cut = training_features(form, examples)
    smoothing = trainer_arguments.label_smoothing_factor
    trains_biases = run.is_new_format and shifts_outside_the_head(form.model)
    if layer_decay is None:  # Reporters log the value that is used.
        layer_decay = run.options["layer_decay"] = 1.0 if recipe else job.layer_decay
    trainer = (RegressionTrainer if job.name == "regression" else TaskTrainer)(
        form,
        trainer_arguments,
        layer_decay=layer_decay,
        model=adapters.with_adapters(form.model, lora_rank, trains_biases) if lora else form.model,
        train_dataset=features,
        eval_dataset=held_out or None,
        compute_loss_func=balanced_loss(form, examples, smoothing) if class_weights else None,
        callbacks=[] if early_stopping_patience is None else [EarlyStopping(early_stopping_patience)],
    )
    for callback in [*[CheckUsersMetric(trainer)] * is_users_metric, *(callbacks or ())]:
        trainer.add_callback(callback)

    results = run.train(
        trainer,
        f"{'Trained from scratch' if recipe else 'Fine-tuned'} on {job.name}.",
        base_model=model and str(model),
        dataset=dataset_name or (job.hub[0] if job.hub and not data.given else None),
        dataset_name=scored.path.name
        if isinstance(scored := data.given.get("validation"), File)
        else dataset_name or job.name,
    )
    results |= {"train_examples": len(examples), "train_truncated": cut}
    results |= {"train_skipped": whole.total("skipped"), "train_mended": whole.total("mended")}
    results |= {"skipped": sum(reading.total("skipped") for reading in validation.values())}
    trained: Any = trainer.model
    form.model = trainer.model = trained.merge_and_unload() if lora else trained
    fold_scale(form.model)
    batch_size = trainer_arguments.per_device_eval_batch_size
    if job.name == "squad_v2":
        form.model.config.no_answer_threshold = best_threshold(form, for_threshold, batch_size)
    if tune_threshold:
        predicted = predict_examples(form, for_threshold, batch_size).rows
        cast(MultiLabelFormat, form).tune_threshold(for_threshold, predicted)
        results["threshold"] = form.model.config.multi_label_threshold
    scores, test_scores = score_parts(form, held_out, batch_size), score_parts(form, scored_tests, batch_size)
    trainer.report(scores, "eval")
    trainer.report(test_scores, "test")
    results |= {f"test_{name}": value for name, value in test_scores.items()}
    if tests:
        write_test_predictions(form, tests, batch_size, run.staging / PREDICTIONS)
    return run.finish(trainer, results, scores)


def _splits(
    data: TaskData, share: float | None, max_training: int | None, max_validation: int | None, is_new_format: bool
) -> tuple[Reading, Reading, dict[str, Reading], float]:
    """All training data, what is trained on, the parts to validate on, and the share that was held out for those."""
    check_limit(max_training)
    if is_new_format:
        data.check_splits_apart()
    validation = data.read("validation", max_validation, required=False)
    if validation and share:
        raise ValueError(f"There is validation data in {validation[''].source}, so leave --validation-split out.")
    whole = data.read("train", max_training if validation and data.task.labels else None)[""]
    is_asked_for = bool(share)
    if share is None:
        share = holding_out.DEFAULT_SHARE * (not validation and len(whole.examples) >= holding_out.MIN_EXAMPLES)
    kept, held = (
        holding_out.hold_out(data.task, whole.examples, share, is_new_format) if share else (whole.examples, [])
    )
    if held:
        source = f"{len(held):,} examples held out of {whole.source}"
        validation = {"": Reading(source, held[:max_validation], classes=whole.classes)}
    elif is_asked_for:
        raise ValueError(f"{whole.source} has too few different texts for a --validation-split of {share}.")
    return whole, replace(whole, examples=kept[:max_training]), validation, share * bool(held)


def _labelled(data: TaskData, tests: Mapping[str, Inputs]) -> dict[str, Reading]:
    """The test data with its labels, if it has any."""
    found = (has_labels(data.task, inputs.examples(), inputs.known_labels) for inputs in tests.values())
    return data.read("test") if tests and not data.has_secret_labels("test") and all(found) else {}


def _content(readings: Iterable[Reading]) -> Iterator[Example]:
    """What a fingerprint covers. RACE's `level` only sorts the scores."""
    examples = (example for reading in readings for example in reading.examples)
    return ({name: value for name, value in row.items() if name != "level"} | {"place": None} for row in examples)


def _defaults(task: Task, from_scratch: bool) -> dict[str, Any]:
    defaults = task.training | EVERY_TASK
    if from_scratch:
        defaults |= FROM_SCRATCH | {"num_train_epochs": FROM_SCRATCH_EPOCHS.get(task.name, 5)}
    return defaults


def _checkpointing(task: Task, given: Mapping[str, object], is_telling: bool) -> dict[str, Any]:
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
    picks_best = in_step and is_telling and task.name != "imdb"  # IMDB has only its test set to pick by.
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
        return XLNetTokenizer.from_text(texts, recipe.data["vocab_size"], grow=True)
    return TransfoXLTokenizer.from_text(texts, str(name or recipe.data["tokenizer"]))
