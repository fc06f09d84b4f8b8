"""The `train` and `pretrain` jobs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import datasets
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..inference.ids import BareIds, tokenizer_of
from ..loading.models import check_vocabulary, family_of, load_config, load_for_training, preset_config
from ..options.declaring import PathLike, Results
from ..options.presets import VARIED_STREAMS, Preset, preset_named
from ..options.shared import RunOptions
from ..tables.reading import refuse_unread_options
from ..training.overlap import Overlap
from ..training.run import Run, training_job
from ..training.supported import check_metric
from .corpus import Corpus
from .job_data import (
    CorpusFiles,
    CorpusOptions,
    NextTokenOptions,
    fit_to_model,
    ids_needed,
    require_documents,
    rows_of,
)
from .memory_trainer import MemoryTrainer
from .optimizers import Muon, equip
from .permutation import PermutationCollator
from .pretraining_examples import PermutationObjective, RowObjective
from .sources import Paths, Source
from .streams import NextTokenObjective, Objective, trained_tgt_len
from .vocabularies import PIECES, add_commonest_words, tokenizer_for

CONTINUED: dict[str, dict[str, Any]] = {
    "transfo-xl": {"learning_rate": 1e-4, "lr_scheduler_type": "cosine", "max_grad_norm": 0.25, "num_train_epochs": 1},
    "xlnet": {"learning_rate": 1e-4, "weight_decay": 0.01, "adam_epsilon": 1e-6, "num_train_epochs": 1},
}
"""The recipes for going on from a trained model."""
TEST_SETTINGS = {"tgt_len", "mem_len", "clamp_len", "same_length"}
METRICS = ("loss", "perplexity", "bits_per_token")
DATA_OPTIONS = (
    *("train_file", "validation_file", "dataset_name", "dataset_config_name"),
    *("text_column", "encoding", "dialect", "header", "spelled_out"),
)
Sources = tuple[Source, Source | None]
"""For training and, if there is any, for validation."""


@dataclass(kw_only=True)
class LanguageOptions(RunOptions, CorpusOptions):
    train_file: CorpusFiles = None
    validation_file: Annotated[Paths | None, "Held-out data, scored after training."] = None
    tokenizer: Annotated[
        PathLike | None, "Any saved one, a `spiece.model`, or word, char or byte to build one. Token ids need none."
    ] = None
    vocab_size: Annotated[
        int | None, "The largest size of a new vocabulary. For token ids its size, by default up to the largest id."
    ] = None
    lower_case: Annotated[bool, "Make a new tokenizer, or XLNet's, lower-case the text."] = False
    shuffle: Annotated[
        bool | None, "Other offsets and another order of documents in each epoch. On, except in the papers' presets."
    ] = None
    empty_memory_rate: Annotated[
        float | None, "The chance of emptying a stream's memory before a step. 0.05, but 0 in the papers' presets."
    ] = None

    @property
    def overrides(self) -> dict[str, Any]:
        lengths = {name: vars(self).get(name) for name in ("tgt_len", "mem_len")}
        return {name: value for name, value in lengths.items() if value is not None} | super().overrides


@dataclass(kw_only=True)
class TrainOptions(LanguageOptions, NextTokenOptions):
    add_words: Annotated[int, "Add up to this many of the corpus's commonest unknown words to those of --model."] = 0
    segments_per_step: Annotated[int, "Segments in a step. Gradients flow through the memory between them."] = 1
    eval_mem_len: Annotated[int | None, "Positions in the memory during evaluation."] = None
    muon_learning_rate: Annotated[float | None, "Muon's rate for the layers, or 0 for none. 0.02 is usual."] = None
    average_last: Annotated[float | None, "Average the weights over this last share of the steps, or 0 for none."] = (
        None
    )


@training_job(TrainOptions, (*DATA_OPTIONS, "eval_mem_len", "muon_learning_rate", "average_last"))
def train(run: Run, options: TrainOptions) -> Results:
    """Train Transformer-XL on a corpus, from a preset or onwards from a model."""
    recipe: Preset = run.recipe(lambda: _recipe("transfo-xl", "train", options))
    overrides, eval_mem_len = options.overrides, options.eval_mem_len
    if options.add_words < 0 or (options.add_words and not options.model):
        raise ValueError("--add-words takes a positive number, and needs --model. A preset builds a new vocabulary.")
    began = load_config(start) if (start := run.checkpoint or options.model) else None
    may_be_spelled_out = bool(((began.evaluation or {}) if began else recipe.data).get("spelled_out"))
    if run.conventions.detects_spelling:
        may_be_spelled_out = getattr(tokenizer_of(str(run.checkpoint)), "unit", None) in ("byte", "char")
    sources = _sources(run, options, lambda source: source.with_spelling(options.spelled_out, may_be_spelled_out))

    def make_tokenizer(source: Source) -> Any:
        made = tokenizer_for(options, source, recipe.data.get("tokenizer"))
        if options.add_words:
            run.keep("added_words", lambda: add_commonest_words(made, source, options.add_words))
        return made

    def make_objectives(config: PreTrainedConfig, *_: object) -> tuple[Objective, Objective]:
        config.tgt_len = trained_tgt_len(config)
        if config.segment_len and "segment_len" not in overrides and "tgt_len" in overrides:
            config.segment_len = config.tgt_len  # The head would cut each segment again.
        stored = config.evaluation or {}
        resets = bool(stored.get("reset_documents") if options.reset_documents is None else options.reset_documents)
        # Test settings suit only the lengths that they were found for.
        tested = {} if overrides.keys() & TEST_SETTINGS else {n: v for n, v in stored.items() if n in TEST_SETTINGS}
        tested |= {} if eval_mem_len is None else {"mem_len": eval_mem_len}
        reading = {"reset_documents": resets, "spelled_out": may_be_spelled_out or bool(sources[0].spelled_out)}
        config.evaluation = tested | {name: True for name, is_set in reading.items() if is_set} or None
        objective = NextTokenObjective(
            config.tgt_len, reset_documents=resets, segments_per_step=options.segments_per_step
        )
        longer = recipe.data.get("eval_mem_len") if eval_mem_len is None and options.mem_len is None else eval_mem_len
        return objective, replace(objective.for_evaluation(), mem_len=longer)

    trainer = _trainer(run, recipe, options, sources, make_tokenizer, make_objectives)
    equip(trainer, recipe.data, options.muon_learning_rate, options.average_last)
    uses_muon = isinstance(trainer.optimizer, Muon)
    if run.keep("muon", lambda: uses_muon) != uses_muon:
        raise ValueError(f"Cannot resume from {run.checkpoint}: Muon's rate may change, but not whether it is used.")
    return _complete(run, trainer, sources, options)


@dataclass(kw_only=True)
class PretrainOptions(LanguageOptions):
    by_row: Annotated[bool, "Each row or line is one example, without a sentence pair or a memory."] = False
    seq_len: Annotated[int | None, "Tokens in an example. With --by-row, a longer row gives a random window."] = None
    reuse_len: Annotated[int | None, "Tokens of an example that enter the memory."] = None
    perm_size: Annotated[int | None, "Shuffle the order within blocks of this size."] = None
    num_predict: Annotated[int | None, "Targets in an example."] = None
    mask_alpha: Annotated[int, "A span of n targets lies in `n * mask_alpha / mask_beta` tokens of context."] = 6
    mask_beta: Annotated[int, "See --mask-alpha."] = 1
    max_span: Annotated[int, "The longest span of targets."] = 5
    bi_data: Annotated[bool, "Half of each batch is reversed text."] = True


@training_job(PretrainOptions, DATA_OPTIONS)
def pretrain(run: Run, options: PretrainOptions) -> Results:
    """Pretrain XLNet with the permutation objective. Without `tokenizer` or `model`, a vocabulary is trained first."""
    recipe: Preset = run.recipe(lambda: _recipe("xlnet", "pretrain", options))
    sizes, by_row, num_predict = preset_named("xlnet-base").data | recipe.data, options.by_row, options.num_predict
    length = sizes["seq_len"] if options.seq_len is None else options.seq_len
    spans = {name: getattr(options, name) for name in ("perm_size", "mask_alpha", "mask_beta", "max_span")}
    if by_row:
        with_memory = ("reuse_len", "mem_len", "empty_memory_rate", "bi_data")
        options.refuse("with --by-row, which reads each row alone and forwards", *with_memory)

    def on_streams(config: PreTrainedConfig, vocabulary: object, _: object) -> tuple[Objective, Objective]:
        if config.mem_len is None:  # The Hub's configs keep everything, which would grow without end here.
            config.mem_len = 3 * length // 4
        reused = length // 2 if options.reuse_len is None else options.reuse_len
        targets = max(1, sizes["num_predict"] * length // sizes["seq_len"]) if num_predict is None else num_predict
        collator = PermutationCollator(vocabulary, targets, reuse_len=reused, **spans)
        objective = PermutationObjective(collator, length, options.bi_data)
        return objective, objective.for_evaluation()

    def on_rows(config: PreTrainedConfig, vocabulary: object, corpora: list[Corpus]) -> tuple[Objective, Objective]:
        collator = PermutationCollator(vocabulary, num_predict, **spans)
        pad = config.pad_token_id if vocabulary is None else None
        training = RowObjective(collator, length, corpora[0], options.shuffle is not False, pad)
        if training.count == 1:
            raise ValueError(
                f"--by-row found a single row in {corpora[0].name}. Use a table, a text with an example on each line, "
                "an array with two axes, or one whose rows end at --config-overrides eos_token_id=N."
            )
        return training, RowObjective(collator, length, corpora[-1], False, pad)

    def make_tokenizer(source: Source) -> Any:
        return tokenizer_for(options, source, PIECES, sizes["vocab_size"])

    sources = _sources(run, options, lambda source: replace(source, by_row=by_row, needs_end_token=False))
    if by_row and options.preset:  # Such a model has seen whole rows only, so scoring should keep the whole row too.
        recipe = replace(recipe, config=recipe.config | {"mem_len": None})
    trainer = _trainer(run, recipe, options, sources, make_tokenizer, on_rows if by_row else on_streams)
    return _complete(run, trainer, sources, options)


def _recipe(model_type: str, command: str, options: LanguageOptions) -> Preset:
    preset, model = options.preset, options.model
    if (preset is None) == (model is None):
        raise ValueError("Pass either --preset, to start from scratch, or --model, to go on from one.")
    if preset is not None:
        recipe = preset_named(preset)
    else:
        found = family_of(load_config(str(model)))
        recipe = Preset(found, {}, CONTINUED.get(found, {}), VARIED_STREAMS)
    if recipe.model_type != model_type:
        hint = "`train` is for Transformer-XL and `pretrain` for XLNet"
        raise ValueError(f"`{command}` cannot train {preset or model}, a {recipe.model_type} model: {hint}.")
    return recipe


def _sources(run: Run, options: LanguageOptions, adjust: Callable[[Source], Source]) -> Sources:
    if bool(options.train_file) == bool(options.dataset_name):
        raise ValueError("Pass either --train-file or --dataset-name.")
    only_looks_up = run.conventions.only_looks_up
    training = adjust(replace(options.source(options.train_file, "train"), only_looks_up=only_looks_up))
    if not (options.validation_file or _has_validation_split(options)):
        refuse_unread_options(options, training.parts)
        return training, None
    held_out = adjust(replace(options.source(options.validation_file, "validation"), only_looks_up=only_looks_up))
    refuse_unread_options(options, [*training.parts, *held_out.parts])
    return training.without(held_out) if run.conventions.keeps_data_apart else training, held_out


def _has_validation_split(options: LanguageOptions) -> bool:
    name = options.dataset_name
    return bool(name) and "validation" in datasets.get_dataset_split_names(name, options.dataset_config_name)


def _trainer(
    run: Run,
    recipe: Preset,
    options: LanguageOptions,
    sources: Sources,
    make_tokenizer: Callable[[Source], Any],
    make_objectives: Callable[[Any, Any, list[Corpus]], tuple[Objective, Objective]],
) -> MemoryTrainer:
    arguments = run.training_arguments({"per_device_eval_batch_size": 10, **recipe.training})
    check_metric(arguments, METRICS)
    (source, held_out), model_name, overrides = sources, options.model, options.overrides
    run.check_do_eval(held_out is not None)
    options.refuse("for a language model. Use `evaluate` or `score`", do_predict=arguments.do_predict)
    if not source.holds_ids:
        source.require_text()
    tokenizer = run.tokenizer(lambda: make_tokenizer(source))
    with arguments.main_process_first(local=True):
        if run.conventions.lacks_cut_share and options.vocab_size:
            tokenizer.cut_share = round(Corpus._of(source, tokenizer).unknown or 0, 3)
        corpora = [Corpus._of(each, tokenizer) for each in (source, held_out) if each]

    def make_config() -> Any:
        if model_name:
            return load_config(model_name, overrides)
        size = overrides.get("vocab_size", options.vocab_size)
        return preset_config(recipe, tokenizer or BareIds(ids_needed(corpora) if size is None else size), overrides)

    config, grows = run.config(make_config, overrides), bool(run.options.get("add_words"))
    if tokenizer is not None and not grows:
        check_vocabulary(config, tokenizer)
    for corpus in corpora:
        fit_to_model(corpus, config)
    objective, eval_objective = make_objectives(config, tokenizer, corpora)
    run.check_data("training data", [corpora[0].fingerprint])
    if held_out:
        run.check_validation_data([corpora[1].fingerprint])
    streams = {name: recipe.data[name] for name in VARIED_STREAMS if name in recipe.data}
    streams |= {name: run.options[name] for name in VARIED_STREAMS if run.options[name] is not None}
    network = load_for_training(AutoModelForCausalLM, run.checkpoint or model_name, config)
    if grows and len(tokenizer) > config.vocab_size:
        network.resize_token_embeddings(len(tokenizer))
    trainer = MemoryTrainer(
        network,
        arguments,
        train_dataset=corpora[0],
        eval_dataset=corpora[1] if held_out else None,
        processing_class=tokenizer,
        objective=objective,
        eval_objective=eval_objective,
        **({} if source.by_row else streams),
    )
    if held_out:
        trainer.get_eval_dataloader()  # A text that is too short, or mostly unknown, must fail before training.
    if getattr(objective, "reset_documents", False):
        require_documents(corpora[0])
    return trainer


def _complete(run: Run, trainer: Any, sources: Sources, options: LanguageOptions) -> Results:
    (source, held_out), dataset_name = sources, options.dataset_name
    seen = {}
    if held_out:
        overlap = Overlap(rows_of(source, trainer.train_dataset), rows_of(held_out, trainer.eval_dataset))
        if not run.goes_on_with("validation data"):
            overlap.refuse_copy(held_out.name, "validation")
        if trainer.eval_dataset.is_text or trainer.eval_dataset.has_rows_of_ids:
            seen["seen_in_training"] = overlap.rows
    results = run.train(
        trainer,
        f"Trained on {dataset_name or source.public_name}.",
        base_model=options.model and str(options.model),
        dataset=dataset_name,
        dataset_name=held_out and held_out.public_name,
    )
    results["parameters"] = trainer.model.num_parameters()
    if "added_words" in run.record.kept:
        results["added_words"] = run.record.kept["added_words"]
    scores, results["unknown"] = {}, (trainer.eval_dataset or trainer.train_dataset).unknown
    if held_out:
        metrics = trainer.evaluate()
        scores = {name: metrics[f"eval_{name}"] for name in METRICS} | seen
        results["tokens"] = metrics["eval_tokens"]
    return run.finish(trainer, results, scores)
