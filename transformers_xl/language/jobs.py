"""The `train`, `pretrain` and `evaluate --file` jobs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoModelForCausalLM

from ..reading.files import PathLike
from ..runs.life_cycle import run_training, save_run, training_arguments
from ..runs.loading import check_vocabulary, load_config, load_tokenizer, load_trained, preset_config, with_overrides
from ..runs.presets import Preset, preset_named
from ..tokenization.tokenization_transfo_xl import UNITS, TransfoXLTokenizer
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .corpus import Corpus
from .memory_trainer import DEFAULT_TGT_LEN, MemoryTrainer
from .permutation import PermutationCollator
from .perplexity import DynamicEvaluation, stream_loss
from .pretraining_examples import PermutationObjective
from .streams import NextTokenObjective, Objective, Streams
from .text_source import TextSource

CONTINUED: dict[str, dict[str, Any]] = {
    "transfo-xl": {"learning_rate": 1e-4, "lr_scheduler_type": "cosine", "max_grad_norm": 0.25, "num_train_epochs": 1},
    "xlnet": {"learning_rate": 1e-4, "weight_decay": 0.01, "adam_epsilon": 1e-6, "num_train_epochs": 1},
}
"""The recipes for going on from a trained model."""


@dataclass(frozen=True)
class _Texts:
    """The options that say where the text is."""

    train_file: PathLike | None
    validation_file: PathLike | None
    dataset_name: str | None
    dataset_config_name: str | None
    text_column: str

    def sources(self) -> tuple[TextSource, TextSource | None]:
        if (self.train_file is None) == (self.dataset_name is None):
            raise ValueError("Pass either --train-file or --dataset-name.")
        held_out = TextSource(str(self.validation_file), self.text_column) if self.validation_file else None
        if self.dataset_name is None:
            return TextSource(str(self.train_file), self.text_column), held_out
        splits = datasets.get_dataset_split_names(self.dataset_name, self.dataset_config_name)
        training, validation = (
            TextSource(self.dataset_name, self.text_column, split, self.dataset_config_name)
            for split in ("train", "validation")
        )
        return training, held_out or (validation if "validation" in splits else None)


def train(
    *,
    output_dir: PathLike,
    preset: str | None = None,
    model: PathLike | None = None,
    train_file: PathLike | None = None,
    validation_file: PathLike | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    text_column: str = "text",
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    tgt_len: int | None = None,
    mem_len: int | None = None,
    eval_mem_len: int | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    overwrite_output_dir: bool = False,
    **arguments: Any,
) -> dict[str, Any]:
    """Train Transformer-XL on a corpus, from a preset or onwards from a model. `arguments` are Trainer's."""
    recipe = _recipe("transfo-xl", "train", preset, model)
    lengths = {name: value for name, value in (("tgt_len", tgt_len), ("mem_len", mem_len)) if value is not None}
    if eval_mem_len is None and mem_len is None:
        eval_mem_len = recipe.data.get("eval_mem_len")

    def make_tokenizer(source: TextSource) -> Any:
        choice = tokenizer or model or recipe.data["tokenizer"]
        if choice not in UNITS:
            return load_tokenizer(choice)
        if model:
            raise ValueError(f"--tokenizer {choice} builds a new vocabulary, which a trained model cannot use.")
        return TransfoXLTokenizer.from_text(source.lines(any_bytes=choice == "byte"), str(choice), vocab_size)

    def make_objectives(config: Any, _: Any) -> tuple[Objective, Objective]:
        config.tgt_len = config.tgt_len or DEFAULT_TGT_LEN
        return NextTokenObjective(config.tgt_len), NextTokenObjective(config.tgt_len, eval_mem_len)

    texts = _Texts(train_file, validation_file, dataset_name, dataset_config_name, text_column)
    trainer_arguments = _arguments(output_dir, overwrite_output_dir, recipe, arguments)
    overrides = {**lengths, **(config_overrides or {})}
    return _run(recipe, model, overrides, texts, trainer_arguments, make_tokenizer, make_objectives)


def pretrain(
    *,
    output_dir: PathLike,
    preset: str | None = None,
    model: PathLike | None = None,
    train_file: PathLike | None = None,
    validation_file: PathLike | None = None,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    text_column: str = "text",
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    seq_len: int | None = None,
    reuse_len: int | None = None,
    mem_len: int | None = None,
    perm_size: int | None = None,
    num_predict: int | None = None,
    mask_alpha: int = 6,
    mask_beta: int = 1,
    bi_data: bool = True,
    config_overrides: Mapping[str, Any] | None = None,
    overwrite_output_dir: bool = False,
    **arguments: Any,
) -> dict[str, Any]:
    """Pretrain XLNet with the permutation objective. Without `tokenizer` or `model`, a vocabulary is trained first."""
    recipe = _recipe("xlnet", "pretrain", preset, model)
    data = recipe.data or preset_named("xlnet-base").data
    length = data["seq_len"] if seq_len is None else seq_len
    reused = length // 2 if reuse_len is None else reuse_len
    targets = max(1, data["num_predict"] * length // data["seq_len"]) if num_predict is None else num_predict

    def make_tokenizer(source: TextSource) -> Any:
        if (saved := tokenizer or model) is None:
            return XLNetTokenizer.from_text(source.lines(), vocab_size or data["vocab_size"])
        return load_tokenizer(saved)

    def make_objectives(config: Any, loaded_tokenizer: Any) -> tuple[Objective, Objective]:
        if config.mem_len is None:  # The Hub's configs keep everything, which would grow without end here.
            config.mem_len = 3 * length // 4
        collator = PermutationCollator(loaded_tokenizer, targets, perm_size, reused, mask_alpha, mask_beta)
        objective = PermutationObjective(collator, length, bi_data)
        return objective, objective.for_evaluation()

    texts = _Texts(train_file, validation_file, dataset_name, dataset_config_name, text_column)
    trainer_arguments = _arguments(output_dir, overwrite_output_dir, recipe, arguments)
    overrides = {**({} if mem_len is None else {"mem_len": mem_len}), **(config_overrides or {})}
    return _run(recipe, model, overrides, texts, trainer_arguments, make_tokenizer, make_objectives)


def evaluate_file(
    model: PathLike,
    file: PathLike,
    *,
    tgt_len: int | None = None,
    mem_len: int | None = None,
    clamp_len: int | None = None,
    same_length: bool | None = None,
    batch_size: int = 1,
    text_column: str = "text",
    dynamic: bool = False,
    dynamic_learning_rate: float = DynamicEvaluation.learning_rate,
    dynamic_decay: float = DynamicEvaluation.decay,
) -> dict[str, Any]:
    """The loss of a language model on a file, read as `batch_size` equal streams, whose first tokens are not scored."""
    overrides = {"mem_len": mem_len, "clamp_len": clamp_len, "same_length": same_length}
    config = load_config(model)
    if config.model_type not in CONTINUED:
        raise ValueError(f"--file evaluates Transformer-XL and XLNet, but {model} is a {config.model_type} model.")
    with_overrides(config, {name: value for name, value in overrides.items() if value is not None})
    if config.mem_len is None:
        config.mem_len = 384  # As in pretraining. Keeping everything would take time quadratic in the file's length.
    tgt_len = getattr(config, "tgt_len", None) or DEFAULT_TGT_LEN if tgt_len is None else tgt_len
    objective = NextTokenObjective(tgt_len, model_type=config.model_type)
    streams = Streams(Corpus.from_file(file, load_tokenizer(model), text_column), objective, batch_size)
    adaptation = DynamicEvaluation(dynamic_learning_rate, dynamic_decay) if dynamic else None
    scores = stream_loss(load_trained(AutoModelForCausalLM, model, config), streams, adaptation)
    lengths = {"tgt_len": tgt_len, "mem_len": config.mem_len, "batch_size": batch_size}
    return {**scores, "tokens_in_file": len(streams.corpus), **lengths}


def _recipe(model_type: str, command: str, preset: str | None, model: PathLike | None) -> Preset:
    if (preset is None) == (model is None):
        raise ValueError("Pass either --preset, to start from scratch, or --model, to go on from one.")
    if preset is not None:
        recipe = preset_named(preset)
    else:
        found = load_config(str(model)).model_type
        recipe = Preset(found, {}, CONTINUED.get(found, {}))
    if recipe.model_type != model_type:
        hint = "`train` is for Transformer-XL and `pretrain` for XLNet"
        raise ValueError(f"`{command}` cannot train {preset or model}, a {recipe.model_type} model: {hint}.")
    return recipe


def _arguments(output_dir: PathLike, overwrite: bool, recipe: Preset, given: Mapping[str, Any]) -> Any:
    return training_arguments(output_dir, overwrite, {"per_device_eval_batch_size": 10, **recipe.training}, given)


def _run(
    recipe: Preset,
    model_name: PathLike | None,
    overrides: Mapping[str, Any],
    texts: _Texts,
    arguments: Any,
    make_tokenizer: Callable[[TextSource], Any],
    make_objectives: Callable[[Any, Any], tuple[Objective, Objective]],
) -> dict[str, Any]:
    source, held_out = texts.sources()
    if not any(line.strip() for line in source.lines(any_bytes=True)):
        raise ValueError(f"{source} is empty: it holds no text.")
    tokenizer = make_tokenizer(source)
    config = load_config(model_name, overrides) if model_name else preset_config(recipe, tokenizer, overrides)
    check_vocabulary(config, tokenizer)
    objective, eval_objective = make_objectives(config, tokenizer)
    with arguments.main_process_first():
        corpus, validation = Corpus(source, tokenizer), Corpus(held_out, tokenizer) if held_out else None
    if model_name:
        model = AutoModelForCausalLM.from_pretrained(str(model_name), config=config)
    else:
        model = AutoModelForCausalLM.from_config(config)
    trainer = MemoryTrainer(
        model,
        arguments,
        train_dataset=corpus,
        eval_dataset=validation,
        processing_class=tokenizer,
        objective=objective,
        eval_objective=eval_objective,
    )
    if validation is not None:
        trainer.get_eval_dataloader()  # A text that is too short should say so before training, not after.
    results = {**run_training(trainer), "parameters": model.num_parameters()}
    scores = {}
    if validation is not None:
        metrics = trainer.evaluate()
        scores = {name: metrics[f"eval_{name}"] for name in ("loss", "perplexity", "bits_per_token")}
        results["tokens"] = metrics["eval_tokens"]
    return save_run(
        trainer,
        results,
        scores,
        f"Trained on {texts.dataset_name or Path(source.location).name}.",
        base_model=model_name and str(model_name),
        dataset=texts.dataset_name,
        dataset_name=held_out and Path(held_out.location).name,
    )
