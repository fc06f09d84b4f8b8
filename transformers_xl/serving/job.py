"""The `export` job."""

import math
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from ..hub.cards import CARD, FAMILIES
from ..hub.model_files import WEIGHTS
from ..inference.exporting import trace, write_onnx
from ..inference.scoring import SEGMENT_LEN, start_token
from ..integrations.int8_format import is_int8
from ..modeling.heads.segments import evaluation_lengths
from ..runs.loading import check_vocabulary, load_config, load_tokenizer, load_trained
from ..runs.supported import refuse_unused
from ..saving import commit, files_in, locked, staging_in
from ..tasks.catalogue import WHOLE_TEXT_KINDS, task_named
from ..tasks.formats.answering import MAX_QUESTION_TOKENS, reads_question_first
from ..tasks.models import has_task_head, model_labels, set_labels, task_of, trained_format, unused_options
from ..tokenization.original_encoding import OriginalEncoder
from .checking import Comparisons, language_comparisons, largest_difference, task_comparisons
from .readme import CODE_FILE, readme, snippet_source

GRAPH, LARGE_WEIGHTS = "model.onnx", "model.onnx.data"
WRITTEN = (GRAPH, LARGE_WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json", CARD, CODE_FILE)


@dataclass
class Plan:
    """What to export, and how it is served."""

    model: Any
    tokenizer: Any
    snippet: str
    inputs: list[str]
    mem_len: int
    settings: dict[str, Any]
    """For the snippet. They are stored in the config."""
    compare: Callable[[Any], Comparisons]


def export_model(
    model: str | Path,
    output_dir: str | Path,
    *,
    task: str | None = None,
    max_length: int | None = None,
    doc_stride: int | None = None,
    long_documents: bool | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a folder that ONNX Runtime serves without PyTorch, after checking its results against PyTorch's.

    It has `model.onnx`, the tokenizer, `config.json`, and a README whose code gives the answers of `predict`, or of
    `generate` and `score`. Settings that are not given are those that the model was fine-tuned with.

    Args:
        model: A model folder or Hub id.
        output_dir: The folder to write.
        task: By default the model's own.
        max_length: Tokens in an input, a window or a segment.
        doc_stride: Tokens that neighbouring windows share.
        long_documents: Read whole texts, in segments, with memory.
        overwrite: Replace an earlier export in that folder.
    """
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ImportError(f"export needs {', '.join(missing)}. Install them, or this package's `onnx` extra.")
    config, folder = load_config(model), Path(output_dir)
    _check_model(model, config)
    options: dict[str, Any] = {"max_length": max_length, "doc_stride": doc_stride, "long_documents": long_documents}
    with locked(folder), staging_in(folder) as draft:
        _check_folder(folder, overwrite)
        if not has_task_head(config):
            refuse_unused("on a language model", task=task, **options)
            plan = _language_plan(model, config)
        else:
            plan = _task_plan(model, config, task, options)
        check_vocabulary(config, plan.tokenizer)
        _write(plan, draft)
        predictor = runpy.run_path(str(draft / CODE_FILE))["Predictor"](draft)
        difference, files = largest_difference(plan.compare(predictor)), files_in(draft)
        del predictor  # Windows cannot move a file that a session has mapped.
        commit(folder, stale=[LARGE_WEIGHTS])
    return {"output_dir": str(folder), "files": files, "inputs": plan.inputs, "largest_difference": difference}


def _check_model(name: str | Path, config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise ValueError(f"export is for XLNet and Transformer-XL, and {name} is a {config.model_type} model.")
    if is_int8(config):
        raise ValueError(f"{name} is an int8 model, which cannot be exported. Use the float model that it came from.")
    if config.architectures in (["XLNetModel"], ["TransfoXLModel"]):
        raise ValueError(f"{name} has no head. Fine-tune it first, or export its hidden states with `export_onnx`.")


def _check_folder(folder: Path, overwrite: bool) -> None:
    if any(WEIGHTS.fullmatch(path.name) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds a model, whose config and card would be lost. Choose another folder.")
    if (taken := [name for name in WRITTEN if (folder / name).exists()]) and not overwrite:
        raise FileExistsError(f"{folder} already has a {taken[0]}. Pass --overwrite to replace it.")


def _language_plan(name: str | Path, config: Any) -> Plan:
    model, tokenizer = load_trained(AutoModelForCausalLM, name, config).cpu().float(), load_tokenizer(name)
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
        "joins_words": getattr(tokenizer, "unit", None) == "word" and getattr(tokenizer, "_follows_rules", False),
    }
    compare = partial(language_comparisons, model, tokenizer)
    return Plan(model, tokenizer, "language", inputs, mem_len or -1, settings, compare)


def _task_plan(name: str | Path, config: Any, task: str | None, options: dict[str, Any]) -> Plan:
    job = task_named(task) if task else task_of(config)
    refuse_unused(f"on the task {job.name}", **unused_options(job, options))
    form: Any = trained_format(name, config, job, **options, int8=False)
    model, tokenizer, config = form.model.cpu().float(), form.tokenizer, form.model.config
    if job.labels and config.id2label[0] == "LABEL_0":
        set_labels(config, job, model_labels(config, job))
    is_xlnet = config.model_type == "xlnet"
    has_segment_ids = is_xlnet and "token_type_ids" in tokenizer.model_input_names
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_segment_ids]
    snippet, mem_len = "classification" if job.kind in WHOLE_TEXT_KINDS else job.kind, 0
    settings = {
        "kind": job.kind,
        "max_length": form.max_length,
        "truncation_side": tokenizer.truncation_side,
        "original_pairs": getattr(tokenizer, "encoder_class", None) is OriginalEncoder,
        **({"labels": form.names} if job.has_classes else {}),
    }
    if job.kind == "regression":
        settings["scale"] = form.scale
    elif job.kind == "multi-label":
        settings["threshold"] = getattr(config, "multi_label_threshold", 0.5)
    elif job.kind == "tagging":
        settings |= {"doc_stride": form.doc_stride, "span_tags": form.span_tags}
    elif job.kind == "answering":
        settings |= _answering_settings(form)
        inputs += ["p_mask", "cls_index"] * (type(model).__name__ == "XLNetForQuestionAnswering")
    if config.segment_len:
        snippet, mem_len = "long_document", config.mem_len or config.segment_len * is_xlnet
        settings |= {"max_length": config.segment_len, "closing_len": 2 * is_xlnet}
    return Plan(model, tokenizer, snippet, inputs, mem_len, settings, partial(task_comparisons, form))


def _answering_settings(form: Any) -> dict[str, Any]:
    longest = min(MAX_QUESTION_TOKENS, form.max_length // 4)
    room = form.max_length - longest - form.tokenizer.num_special_tokens_to_add(pair=True)
    return {
        "max_question_length": longest,
        "max_answer_length": form.max_answer_length,
        "doc_stride": min(form.doc_stride, room // 2),
        "question_first": reads_question_first(form.model.config, form.tokenizer),
        "cls_token_id": form.tokenizer.cls_token_id,
        "threshold": None if math.isinf(form.threshold) else form.threshold,
    }


def _write(plan: Plan, folder: Path) -> None:
    config = plan.model.config
    segment_len, config.segment_len = config.segment_len, None  # The graph is one step of that loop.
    write_onnx(trace(plan.model, plan.inputs, plan.mem_len), folder / GRAPH)
    config.segment_len = segment_len
    if plan.mem_len:
        plan.inputs += ["mems", "mems_mask"]
        plan.settings["mems_shape"] = [config.n_layer, max(plan.mem_len, 1), 1, config.d_model]
    config.serving = {"inputs": plan.inputs, **plan.settings}
    config.to_json_file(folder / "config.json")
    # The file remembers the tokenizer's last call, but the snippet cuts texts itself.
    plan.tokenizer.backend_tokenizer.no_truncation()
    plan.tokenizer.backend_tokenizer.no_padding()
    plan.tokenizer.save_pretrained(folder)
    (folder / CODE_FILE).write_text(snippet_source(plan.snippet), encoding="utf-8")
    (folder / CARD).write_text(readme(plan.snippet, FAMILIES[config.model_type][0]), encoding="utf-8")
