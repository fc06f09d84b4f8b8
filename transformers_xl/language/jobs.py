"""The `train` and `pretrain` jobs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..reading.files import PathLike
from ..runs.families import family_of
from ..runs.loading import check_vocabulary, load_config, load_for_training, preset_config
from ..runs.presets import VARIED_STREAMS, Preset, preset_named
from ..runs.run import Run, training_job
from ..runs.supported import check_metric
from .corpus import Corpus
from .job_data import BareIds, DataOptions, fit_to_model, require_documents, tokenizer_of
from .memory_trainer import MemoryTrainer
from .optimizers import Muon, equip
from .permutation import PermutationCollator
from .pretraining_examples import PermutationObjective
from .row_examples import RowObjective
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
    *("text_column", "encoding", "dialect", "spelled_out"),
)


@training_job(may_change=(*DATA_OPTIONS, "eval_mem_len", "muon_learning_rate"))
def train(
    run: Run,
    /,
    *,
    output_dir: PathLike,
    preset: str | None = None,
    model: PathLike | None = None,
    train_file: Paths | None = None,
    validation_file: Paths | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    text_column: str = "text",
    encoding: str | None = None,
    dialect: str | None = None,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    lower_case: bool = False,
    add_words: int = 0,
    spelled_out: bool | None = None,
    tgt_len: int | None = None,
    mem_len: int | None = None,
    eval_mem_len: int | None = None,
    reset_documents: bool | None = None,
    shuffle: bool | None = None,
    empty_memory_rate: float | None = None,
    muon_learning_rate: float | None = None,
    average_last: float | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    public: bool = False,
    overwrite_output_dir: bool = False,
    **arguments: object,
) -> dict[str, Any]:
    """Train Transformer-XL on a corpus, from a preset or onwards from a model.

    Args:
        output_dir: Where to write.
        preset: Start from scratch, as with `transfo-xl-tiny`.
        model: Go on from this model folder or Hub id.
        train_file: Text, folders, tables of text or token ids, or .npy files of token ids.
        validation_file: Held-out data, scored after training.
        dataset_name: A Hub data set, in place of the files.
        dataset_config_name: Its configuration.
        text_column: The column or field with the text or the ids. By default text, or else input_ids.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        tokenizer: Any saved one, or word, char or byte to build one. Token ids need none.
        vocab_size: The largest size of a new vocabulary. For token ids its size, by default up to the largest id.
        lower_case: Make a new tokenizer lower-case the text.
        add_words: Add up to this many of the corpus's commonest unknown words to the vocabulary of --model.
        spelled_out: The text is written as the authors prepare enwik8 (104 105 32) or text8 (h i _).
        tgt_len: Tokens in a segment.
        mem_len: Positions in the memory.
        eval_mem_len: Positions in the memory during evaluation.
        reset_documents: Start each document afresh. None then sees those before it.
        shuffle: Other offsets and another order of documents in each epoch. On, except in the papers' presets.
        empty_memory_rate: The chance of emptying a stream's memory before a step. 0.05, but 0 in the papers' presets.
        muon_learning_rate: Muon's rate for the layers' matrices, or 0 for none. 0.02 is usual.
        average_last: Average the weights over this last share of the steps. 0 keeps the last weights.
        config_overrides: Changes to the config, as in `n_layer=4,dropout=0.2`.
        public: With --push-to-hub, make a new repository public. By default it is private.
        overwrite_output_dir: Replace an earlier run in the output folder.
        arguments: Those of `TrainingArguments`.
    """
    recipe: Preset = run.recipe(lambda: _recipe("transfo-xl", "train", preset, model))
    if add_words < 0 or (add_words and not model):
        raise ValueError("--add-words takes a positive number, and needs --model. A preset builds a new vocabulary.")
    lengths = {name: value for name, value in (("tgt_len", tgt_len), ("mem_len", mem_len)) if value is not None}
    overrides = {**lengths, **(config_overrides or {})}
    began = load_config(start) if (start := run.checkpoint or model) else None
    known = (began.evaluation or {}) if began else recipe.data
    may_be_spelled_out = bool(known.get("spelled_out"))
    if not run.is_new_format:  # Such a run looked for that form in any corpus of bytes or characters.
        may_be_spelled_out = getattr(tokenizer_of(str(run.checkpoint)), "unit", None) in ("byte", "char")
    data = DataOptions(
        dataset_name, dataset_config_name, text_column, encoding, dialect, spelled_out, may_be_spelled_out
    )
    sources = _sources(run, data)

    def make_tokenizer(source: Source) -> Any:
        made = tokenizer_for(run, source, recipe.data.get("tokenizer"))
        if add_words:
            run.keep("added_words", lambda: add_commonest_words(made, source, add_words))
        return made

    def make_objectives(config: PreTrainedConfig, *_: object) -> tuple[Objective, Objective]:
        config.tgt_len = trained_tgt_len(config)
        if config.segment_len and "segment_len" not in overrides and "tgt_len" in overrides:
            config.segment_len = config.tgt_len  # The head would cut each segment again.
        stored = config.evaluation or {}
        resets = bool(stored.get("reset_documents") if reset_documents is None else reset_documents)
        # Test settings suit only the lengths that they were found for.
        tested = {} if overrides.keys() & TEST_SETTINGS else {n: v for n, v in stored.items() if n in TEST_SETTINGS}
        tested |= {} if eval_mem_len is None else {"mem_len": eval_mem_len}
        reading = {"reset_documents": resets, "spelled_out": may_be_spelled_out or bool(sources[0].spelled_out)}
        config.evaluation = tested | {name: True for name, is_set in reading.items() if is_set} or None
        objective = NextTokenObjective(config.tgt_len, reset_documents=resets)
        longer = recipe.data.get("eval_mem_len") if eval_mem_len is None and mem_len is None else eval_mem_len
        return objective, replace(objective, mem_len=longer)

    trainer = _trainer(run, recipe, model, overrides, sources, make_tokenizer, make_objectives)
    equip(trainer, recipe.data, muon_learning_rate, average_last)
    uses_muon = isinstance(trainer.optimizer, Muon)
    if run.keep("muon", lambda: uses_muon) != uses_muon:
        raise ValueError(f"Cannot resume from {run.checkpoint}: Muon's rate may change, but not whether it is used.")
    return _complete(run, trainer, sources, dataset_name, model)


@training_job(may_change=DATA_OPTIONS)
def pretrain(
    run: Run,
    /,
    *,
    output_dir: PathLike,
    preset: str | None = None,
    model: PathLike | None = None,
    train_file: Paths | None = None,
    validation_file: Paths | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    text_column: str = "text",
    encoding: str | None = None,
    dialect: str | None = None,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    lower_case: bool = False,
    by_row: bool = False,
    seq_len: int | None = None,
    reuse_len: int | None = None,
    mem_len: int | None = None,
    perm_size: int | None = None,
    num_predict: int | None = None,
    mask_alpha: int = 6,
    mask_beta: int = 1,
    max_span: int = 5,
    bi_data: bool = True,
    shuffle: bool | None = None,
    empty_memory_rate: float | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    public: bool = False,
    overwrite_output_dir: bool = False,
    **arguments: object,
) -> dict[str, Any]:
    """Pretrain XLNet with the permutation objective. Without `tokenizer` or `model`, a vocabulary is trained first.

    Args:
        output_dir: Where to write.
        preset: Start from scratch, as with `xlnet-tiny`.
        model: Go on from this model folder or Hub id.
        train_file: Text, folders, tables of text or token ids, or .npy files of token ids.
        validation_file: Held-out data, scored after training.
        dataset_name: A Hub data set, in place of the files.
        dataset_config_name: Its configuration.
        text_column: The column or field with the text or the ids. By default text, or else input_ids.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        tokenizer: Any saved one, a `spiece.model`, or word, char or byte to build one. Token ids need none.
        vocab_size: The largest size of a new vocabulary. For token ids its size, by default up to the largest id.
        lower_case: Make a new tokenizer, or XLNet's, lower-case the text.
        by_row: Each row, or each line of a text, is one example, without a sentence pair or a memory.
        seq_len: Tokens in an example. With --by-row, a longer row gives a random window of this length.
        reuse_len: Tokens of an example that enter the memory.
        mem_len: Positions in the memory.
        perm_size: Shuffle the order within blocks of this size.
        num_predict: Targets in an example.
        mask_alpha, mask_beta: A span of n targets lies in `n * mask_alpha / mask_beta` tokens of context.
        max_span: The longest span of targets.
        bi_data: Half of each batch is reversed text.
        shuffle: Other offsets and another order of documents in each epoch. On, except in the papers' presets.
        empty_memory_rate: The chance of emptying a stream's memory before a step. 0.05, but 0 in the papers' presets.
        config_overrides: Changes to the config, as in `n_layer=4,dropout=0.2`.
        public: With --push-to-hub, make a new repository public. By default it is private.
        overwrite_output_dir: Replace an earlier run in the output folder.
        arguments: Those of `TrainingArguments`.
    """
    recipe: Preset = run.recipe(lambda: _recipe("xlnet", "pretrain", preset, model))
    sizes = preset_named("xlnet-base").data | recipe.data
    length = sizes["seq_len"] if seq_len is None else seq_len
    spans: dict[str, Any] = {"mask_alpha": mask_alpha, "mask_beta": mask_beta, "max_span": max_span}
    if by_row:
        with_memory = {"reuse_len": reuse_len, "mem_len": mem_len, "empty_memory_rate": empty_memory_rate}
        run.refuse_unused("with --by-row, which reads each row alone and forwards", **with_memory, bi_data=bi_data)

    def on_streams(config: PreTrainedConfig, vocabulary: object, _: object) -> tuple[Objective, Objective]:
        if config.mem_len is None:  # The Hub's configs keep everything, which would grow without end here.
            config.mem_len = 3 * length // 4
        reused = length // 2 if reuse_len is None else reuse_len
        targets = max(1, sizes["num_predict"] * length // sizes["seq_len"]) if num_predict is None else num_predict
        collator = PermutationCollator(vocabulary, targets, perm_size, reused, **spans)
        objective = PermutationObjective(collator, length, bi_data)
        return objective, objective.for_evaluation()

    def on_rows(config: PreTrainedConfig, vocabulary: object, corpora: list[Corpus]) -> tuple[Objective, Objective]:
        collator = PermutationCollator(vocabulary, num_predict, perm_size, **spans)
        pad = config.pad_token_id if vocabulary is None else None
        training = RowObjective(collator, length, corpora[0], shuffle is not False, pad)
        if training.count == 1:
            raise ValueError(
                f"--by-row found a single row in {corpora[0].name}. Use a table, a text with an example on each line, "
                "an array with two axes, or one whose rows end at --config-overrides eos_token_id=N."
            )
        return training, RowObjective(collator, length, corpora[-1], False, pad)

    def make_tokenizer(source: Source) -> Any:
        return tokenizer_for(run, source, PIECES, sizes["vocab_size"])

    data = DataOptions(dataset_name, dataset_config_name, text_column, encoding, dialect)
    sources = _sources(run, data, by_row=by_row, needs_end_token=False)
    overrides = {**({} if mem_len is None else {"mem_len": mem_len}), **(config_overrides or {})}
    if by_row and preset:  # Such a model has seen whole rows only, so scoring should keep the whole row too.
        recipe = replace(recipe, config=recipe.config | {"mem_len": None})
    trainer = _trainer(run, recipe, model, overrides, sources, make_tokenizer, on_rows if by_row else on_streams)
    return _complete(run, trainer, sources, dataset_name, model)


def _recipe(model_type: str, command: str, preset: str | None, model: PathLike | None) -> Preset:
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


def _sources(run: Run, data: DataOptions, **reading: Any) -> tuple[Source, Source | None]:
    source, held_out = data.splits(run.options["train_file"], run.options["validation_file"], run.is_new_format)
    reading["only_looks_up"] = run.keep("only_looks_up", lambda: run.checkpoint is not None)
    return replace(source, **reading), held_out and replace(held_out, **reading)


def _trainer(
    run: Run,
    recipe: Preset,
    model_name: PathLike | None,
    overrides: Mapping[str, Any],
    sources: tuple[Source, Source | None],
    make_tokenizer: Callable[[Source], Any],
    make_objectives: Callable[[Any, Any, list[Corpus]], tuple[Objective, Objective]],
) -> MemoryTrainer:
    arguments = run.training_arguments({"per_device_eval_batch_size": 10, **recipe.training})
    check_metric(arguments, METRICS)
    source, held_out = sources
    run.check_do_eval(held_out is not None)
    run.refuse_unused("for a language model. Use `evaluate` or `score`", do_predict=arguments.do_predict)
    if not source.holds_ids:
        source.require_text()
    tokenizer = run.tokenizer(lambda: make_tokenizer(source))
    with arguments.main_process_first(local=True):
        corpora = [Corpus._of(each, tokenizer) for each in (source, held_out) if each]

    def make_config() -> Any:
        if model_name:
            return load_config(model_name, overrides)
        size = overrides.get("vocab_size", run.options["vocab_size"])
        return preset_config(recipe, tokenizer or BareIds.of(corpora, size), overrides)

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


def _complete(
    run: Run, trainer: Any, sources: tuple[Source, Source | None], dataset_name: str | None, model_name: PathLike | None
) -> dict[str, Any]:
    source, held_out = sources
    results = run.train(
        trainer,
        f"Trained on {dataset_name or source.public_name}.",
        base_model=model_name and str(model_name),
        dataset=dataset_name,
        dataset_name=held_out and held_out.public_name,
    )
    results["parameters"] = trainer.model.num_parameters()
    if "added_words" in run.record.kept:
        results["added_words"] = run.record.kept["added_words"]
    scores, results["unknown"] = {}, (trainer.eval_dataset or trainer.train_dataset).unknown
    if held_out:
        metrics = trainer.evaluate()
        scores = {name: metrics[f"eval_{name}"] for name in METRICS}
        results["tokens"] = metrics["eval_tokens"]
    return run.finish(trainer, results, scores)
