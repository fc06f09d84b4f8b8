"""The `export` job."""

import runpy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from transformers import AutoModelForCausalLM

from ..files.model_files import WEIGHTS
from ..files.saving import commit, files_in, locked, naming_failure, staging_in
from ..hub.cards import CARD, FAMILIES
from ..inference.exporting import trace, write_onnx
from ..inference.ids import BareIds, tokenizer_or_ids
from ..inference.scoring import SEGMENT_LEN, start_token
from ..loading.models import check_vocabulary, load_config, load_trained
from ..modeling.long_rows import Repeated, evaluation_lengths
from ..options.declaring import PathLike, Results, job
from ..options.shared import ModelOptions
from ..quantization.int8_format import is_int8
from ..tasks.configuring import has_task_head, name_outputs, task_for
from ..tasks.options import LengthOptions, TaskName
from ..tasks.runner import trained_runner
from ..tokenization.original_encoding import OriginalEncoder
from ..tokenization.unknown_tokens import UnknownTokens
from .checking import Comparisons, language_comparisons, largest_difference, sample_inputs, task_comparisons
from .readme import CODE_FILE, predictor_source, readme

GRAPH, LARGE_WEIGHTS = "model.onnx", "model.onnx.data"
WRITTEN = (GRAPH, LARGE_WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json", CARD, CODE_FILE)
SHOWN_INPUTS = "the mill stands on the river", "where is the mill", ["river", "hill"]
"""For the README. They have no capital and no full stop, which a vocabulary of characters may lack."""


@dataclass
class ExportOptions(ModelOptions, LengthOptions):
    output_dir: Annotated[PathLike, "The folder to write."]
    _: KW_ONLY
    task: TaskName = None
    overwrite: Annotated[bool, "Replace an earlier export in that folder."] = False


@dataclass
class Plan:
    """What to export, and how it is served."""

    model: Any
    tokenizer: Any
    inputs: list[str]
    mem_len: int
    settings: dict[str, Any]
    """For the predictor. They are stored in the config."""
    code: str
    calls: list[str]
    """Those that the README shows."""
    compare: Callable[[Any], Comparisons]


@job(ExportOptions)
def export_model(options: ExportOptions) -> Results:
    """Write a folder that ONNX Runtime serves without PyTorch, after checking its results against PyTorch's.

    It has `model.onnx`, the tokenizer, `config.json`, and a README whose code gives the answers of `predict`, or of
    `generate` and `score`. Settings that are not given are those that the model was fine-tuned with.
    """
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ImportError(f"export needs {', '.join(missing)}. Install them, or this package's `onnx` extra.")
    config, folder = load_config(options.model), Path(options.output_dir)
    _check_model(options.model, config)
    with locked(folder), staging_in(folder) as draft:
        _check_folder(folder, options.overwrite)
        plan = (_task_plan if has_task_head(config) else _language_plan)(options, config)
        check_vocabulary(config, plan.tokenizer)
        with naming_failure("the exported model", folder):
            _write(plan, draft)
        predictor = runpy.run_path(str(draft / CODE_FILE))["Predictor"](draft)
        difference, files = largest_difference(plan.compare(predictor)), files_in(draft)
        del predictor  # Windows cannot move a file that a session has mapped.
        commit(folder, stale=WRITTEN)
    return {"output_dir": str(folder), "files": files, "inputs": plan.inputs, "largest_difference": difference}


def _check_model(name: str | Path, config: Any) -> None:
    if config.model_type not in FAMILIES and not has_task_head(config):
        raise ValueError(f"{name} is a {config.model_type} model, which is exported only with a head for a task.")
    if is_int8(config):
        raise ValueError(f"{name} is an int8 model, which cannot be exported. Use the float model that it came from.")
    if config.architectures in (["XLNetModel"], ["TransfoXLModel"]):
        raise ValueError(f"{name} has no head. Fine-tune it first, or export its hidden states with `export_onnx`.")


def _check_folder(folder: Path, overwrite: bool) -> None:
    if any(WEIGHTS.fullmatch(path.name) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds a model, whose config and card would be lost. Choose another folder.")
    if (taken := [name for name in WRITTEN if (folder / name).exists()]) and not overwrite:
        raise FileExistsError(f"{folder} already has a {taken[0]}. Pass --overwrite to replace it.")


def _language_plan(options: ExportOptions, config: Any) -> Plan:
    from .predictors import IdPredictor, LanguagePredictor  # It imports onnxruntime.

    options.refuse("on a language model", "task", "max_length", "doc_stride", "long_documents", "pooling")
    model = load_trained(AutoModelForCausalLM, options.model, config).cpu().float()
    tokenizer = tokenizer_or_ids(options.model)
    inputs, is_xlnet = ["input_ids", "attention_mask"], config.model_type == "xlnet"
    if is_xlnet:  # Only its query stream predicts. The two settings are for pretraining.
        inputs += ["perm_mask", "target_positions"]
        model.config.bi_data, model.config.reuse_len = False, None
    lengths = evaluation_lengths(config)
    segment_len = lengths.pop("segment_len", None)
    model.config.update(lengths)  # The graph has no inputs for them.
    mem_len = model.config.mem_len
    settings = {
        "start_token": None if is_xlnet else start_token(model, tokenizer),
        "segment_len": segment_len or SEGMENT_LEN,
        "prompt_segment_len": segment_len,
        "has_memory": mem_len != 0,
        "unknown": UnknownTokens.of(tokenizer),
        "joins_words": getattr(tokenizer, "unit", None) == "word" and getattr(tokenizer, "_follows_rules", False),
    }
    # Any other text than the model's own may be unknown to its vocabulary.
    calls = ['generate("the mill")', 'score(predictor.generate("the mill")["continuation"])']
    if takes_ids := isinstance(tokenizer, BareIds):
        settings["vocab_size"], calls = len(tokenizer), ["generate([0, 1])", "score([0, 1, 0])"]
    code = _code(IdPredictor if takes_ids else LanguagePredictor, tokenizer)
    compare = partial(language_comparisons, model, tokenizer)
    return Plan(model, tokenizer, inputs, mem_len or -1, settings, code, calls, compare)


def _task_plan(options: ExportOptions, config: Any) -> Plan:
    from .predictors import TaskPredictor

    task = task_for(options, options.task, config)
    runner = trained_runner(options.model, config, task, options)
    model, config, runner.all_scores = runner.model.cpu().float(), runner.model.config, True
    if task.labels and config.id2label[0] == "LABEL_0":
        name_outputs(config, task)
    format, is_xlnet = runner.format, config.model_type == "xlnet"
    own = {field.name: getattr(format, field.name) for field in fields(format) if field.name != "tokenize"}
    settings, mem_len = {"unknown": own.pop("unknown"), "format": own}, 0
    if own.get("reading") == "memory":
        mem_len, settings["repeated_tokens"] = config.mem_len or config.segment_len * is_xlnet, Repeated.of(config)
    shown = sample_inputs(format.example_class, *SHOWN_INPUTS)
    inputs = list(runner.collate([format.encode([format.example_class(**shown)])[0][0].inputs]))
    code = _code(TaskPredictor, runner.tokenizer, type(format))
    call = f"predict({', '.join(map(repr, shown.values()))})"
    return Plan(model, runner.tokenizer, inputs, mem_len, settings, code, [call], partial(task_comparisons, runner))


def _code(base: type, tokenizer: Any, format_class: type | None = None) -> str:
    from .predictors import OriginalTokens

    is_original = getattr(tokenizer, "encoder_class", None) is OriginalEncoder
    return predictor_source([*[OriginalTokens] * is_original, base], format_class)


def _write(plan: Plan, folder: Path) -> None:
    config = plan.model.config
    segment_len, config.segment_len = getattr(config, "segment_len", None), None  # The graph is one step of that loop.
    write_onnx(trace(plan.model, plan.inputs, plan.mem_len), folder / GRAPH)
    config.segment_len = segment_len
    if plan.mem_len:
        plan.inputs += ["mems", "mems_mask"]
        plan.settings["mems_shape"] = [config.n_layer, max(plan.mem_len, 1), 1, config.d_model]
    config.serving = {"inputs": plan.inputs, **plan.settings}
    config.to_json_file(folder / "config.json")
    if not isinstance(plan.tokenizer, BareIds):
        # The file remembers the tokenizer's last call, but the predictor cuts texts itself.
        plan.tokenizer.backend_tokenizer.no_truncation()
        plan.tokenizer.backend_tokenizer.no_padding()
        plan.tokenizer.save_pretrained(folder)
    (folder / CODE_FILE).write_text(plan.code, encoding="utf-8")
    title = FAMILIES[config.model_type][0] if config.model_type in FAMILIES else type(plan.model).__name__
    (folder / CARD).write_text(readme(title, plan.code, plan.calls), encoding="utf-8")
