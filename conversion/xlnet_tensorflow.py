"""The weight map for XLNet's TensorFlow checkpoints, pretrained or fine-tuned."""

import re
from typing import Any

import torch
from torch import Tensor

from ..modeling.xlnet.config import XLNetConfig
from ..modeling.xlnet.heads import XLNetForMultipleChoice, XLNetForSequenceClassification
from ..modeling.xlnet.lm_head import XLNetLMHeadModel
from ..modeling.xlnet.model import XLNetModel
from ..modeling.xlnet.projections import PROJECTIONS, to_linear
from ..modeling.xlnet.qa_heads import XLNetForQuestionAnswering
from .checkpoint import Checkpoint, ConversionError, Converted, Settings

BODY, SUMMARY = "model/transformer", "model/sequnece_summary"  # Spelt so in the checkpoints.
TASK_HEAD = re.compile(r"(model/(classification|regression)_(.+)/logit)/kernel")
PARAMETER_NAMES = {"kernel": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
LAYER_MODULES = {
    "rel_attn/LayerNorm": "rel_attn.layer_norm",
    "ff/LayerNorm": "ff.layer_norm",
    "ff/layer_1": "ff.layer_1",
    "ff/layer_2": "ff.layer_2",
}
SQUAD_MODULES = (
    "start_logits/dense",
    "end_logits/dense_0",
    "end_logits/LayerNorm",
    "end_logits/dense_1",
    "answer_class/dense_0",
    "answer_class/dense_1",
)
POOLING_NAMES = {"q": "query", "k": "key", "v": "value", "o": "output"}
RELEASED = {(12, 768, 12, 32_000): "the size of XLNet-Base", (24, 1024, 16, 32_000): "the size of XLNet-Large"}
ACTIVATIONS = {"gelu": "gelu_new", "relu": "relu"}
"""The authors' `gelu` is the tanh formula."""
TASK_LABELS = {
    "mnli_matched": ["contradiction", "entailment", "neutral"],
    "mnli_mismatched": ["contradiction", "entailment", "neutral"],
    "imdb": ["neg", "pos"],
    "yelp5": ["1", "2", "3", "4", "5"],
}
"""The label order of the authors' run_classifier.py."""


def from_tensorflow(checkpoint: Checkpoint, stated: dict[str, Any], settings: Settings) -> Converted:
    """`stated` is `xlnet_config.json`, if there is one."""
    sizes = _sizes(checkpoint)
    for name, value in sizes.items():
        claimed = stated.get("n_token" if name == "vocab_size" else name, value)
        if claimed != value:
            raise ConversionError(f"xlnet_config.json has {name} {claimed}, but the checkpoint has {value}.")
    settings.recognised = RELEASED.get((sizes["n_layer"], sizes["d_model"], sizes["n_head"], sizes["vocab_size"]))
    activation = settings.choose("ff_activation", stated.get("ff_activation", "gelu"), "ff_activation" in stated)
    if activation not in list(ACTIVATIONS):
        raise ConversionError(f"ff_activation must be one of {list(ACTIVATIONS)}, not {activation!r}.")

    weights = _body(checkpoint, sizes, settings)
    body_only = settings.choose("body_only", None, stored=True)
    model_class, head_fields = (XLNetModel, {}) if body_only else _head(checkpoint, weights, settings)
    if model_class is XLNetModel:
        weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    config = XLNetConfig(
        **sizes,
        **head_fields,
        ff_activation=ACTIVATIONS[activation],
        mem_len=settings.choose("mem_len", 384 if model_class in (XLNetLMHeadModel, XLNetModel) else 0),
        reuse_len=settings.choose("reuse_len", None),
        clamp_len=settings.choose("clamp_len", -1),
        same_length=settings.choose("same_length", False),
        attn_type=settings.choose("attn_type", "bi"),
        bi_data=settings.choose("bi_data", False),
    )
    return Converted(model_class, config, weights)


def _sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    d_model, n_head, d_head = checkpoint.shape(f"{BODY}/layer_0/rel_attn/q/kernel", 3)
    return {
        "vocab_size": checkpoint.shape(f"{BODY}/word_embedding/lookup_table", 2)[0],
        "n_layer": checkpoint.count(BODY + "/layer_{}/rel_attn/q/kernel"),
        "d_inner": checkpoint.shape(f"{BODY}/layer_0/ff/layer_1/kernel", 2)[1],
        "d_model": d_model,
        "n_head": n_head,
        "d_head": d_head,
    }


def _module(checkpoint: Checkpoint, old: str, new: str) -> dict[str, Tensor]:
    """A dense layer or a layer norm, with whichever parameters it has."""
    return {
        f"{new}.{ours}": (checkpoint.take_transposed if theirs == "kernel" else checkpoint.take)(f"{old}/{theirs}")
        for theirs, ours in PARAMETER_NAMES.items()
        if f"{old}/{theirs}" in checkpoint
    }


def _body(checkpoint: Checkpoint, sizes: dict[str, Any], settings: Settings) -> dict[str, Tensor]:
    weights = {"transformer.word_embedding.weight": checkpoint.take(f"{BODY}/word_embedding/lookup_table")}
    for layer in range(sizes["n_layer"]):
        old, new = f"{BODY}/layer_{layer}", f"transformer.layer.{layer}"
        weights |= {f"{new}.rel_attn.{n}": checkpoint.take(f"{old}/rel_attn/{n}/kernel") for n in PROJECTIONS}
        for theirs, ours in LAYER_MODULES.items():
            weights |= _module(checkpoint, f"{old}/{theirs}", f"{new}.{ours}")

    def taken_or_zeros(name: str, *shape: int) -> Tensor:
        if name in checkpoint:
            return checkpoint.take(name)
        settings.notes.append(f"{name} is not in the checkpoint, which never used it, and is set to zeros.")
        return torch.zeros(shape)

    heads = (sizes["n_head"], sizes["d_head"])
    by_layer = {name: checkpoint.take(f"{BODY}/{name}") for name in ("r_w_bias", "r_r_bias")}
    by_layer["r_s_bias"] = taken_or_zeros(f"{BODY}/r_s_bias", *heads)
    by_layer["seg_embed"] = taken_or_zeros(f"{BODY}/seg_embed", sizes["n_layer"], 2, *heads)
    if by_layer["r_w_bias"].dim() == 2:
        settings.notes.append("The shared attention biases are copied into every layer, as the stock format needs.")
    for name, tensor in by_layer.items():
        for layer, row in enumerate(tensor if tensor.dim() > 2 else [tensor] * sizes["n_layer"]):
            weights[f"transformer.layer.{layer}.rel_attn.{name}"] = row.clone()
    return weights | {"transformer.mask_emb": taken_or_zeros(f"{BODY}/mask_emb/mask_emb", 1, 1, sizes["d_model"])}


def _head(checkpoint: Checkpoint, weights: dict[str, Tensor], settings: Settings) -> tuple[Any, dict[str, Any]]:
    """Add the head's weights. Returns its class and its config fields."""
    task = next(filter(None, map(TASK_HEAD.fullmatch, sorted(checkpoint.tensors))), None)
    if task:
        weights |= _module(checkpoint, task[1], "logits_proj")
        count = checkpoint.shape(task[0], 2)[1]
        known = TASK_LABELS.get(task[3], [])
        labels = list(settings.choose("labels", known if len(known) == count else [f"LABEL_{i}" for i in range(count)]))
        if len(set(labels)) != count or len(labels) != count:
            raise ConversionError(f"The head has {count} outputs, so it needs {count} different labels, not {labels}.")
        fields = {
            "problem_type": "regression" if task[2] == "regression" else "single_label_classification",
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
        return XLNetForSequenceClassification, fields | _summary(checkpoint, weights, settings)
    if "logits/dense/kernel" in checkpoint:
        weights |= _module(checkpoint, "logits/dense", "logits_proj")
        return XLNetForMultipleChoice, _summary(checkpoint, weights, settings)
    if "start_logits/dense/kernel" in checkpoint and "answer_class/dense_1/kernel" in checkpoint:
        for module in SQUAD_MODULES:
            weights |= _module(checkpoint, module, module.replace("/", "."))
        beams = {name: settings.choose(name, 5) for name in ("start_n_top", "end_n_top")}
        return XLNetForQuestionAnswering, beams | {"soft_answer_start": True, "uses_segment_ids": True}
    if "model/lm_loss/bias" not in checkpoint:
        return XLNetModel, {}
    weights["lm_loss.bias"] = checkpoint.take("model/lm_loss/bias")
    if "model/lm_loss/weight" in checkpoint:
        weights["lm_loss.weight"] = checkpoint.take("model/lm_loss/weight")
    return XLNetLMHeadModel, {"tie_word_embeddings": "lm_loss.weight" not in weights}


def _summary(checkpoint: Checkpoint, weights: dict[str, Tensor], settings: Settings) -> dict[str, Any]:
    projection = _module(checkpoint, f"{SUMMARY}/summary", "sequence_summary.summary")
    weights |= projection
    attends = f"{SUMMARY}/summary_bias" in checkpoint
    if attends:
        old, new = f"{SUMMARY}/abs_attn", "sequence_summary.attention"
        weights[f"{new}.summary_bias"] = checkpoint.take(f"{SUMMARY}/summary_bias")
        weights |= _module(checkpoint, f"{old}/LayerNorm", f"{new}.layer_norm")
        for theirs, ours in POOLING_NAMES.items():
            weights[f"{new}.{ours}.weight"] = to_linear(theirs, checkpoint.take(f"{old}/{theirs}/kernel", 3))
    summary_type = settings.choose("summary_type", "attn" if attends else "last", stored=attends)
    # The authors apply tanh only as part of the projection.
    activation = "tanh" if projection else "linear"
    fields = {"summary_type": summary_type, "summary_use_proj": bool(projection), "summary_activation": activation}
    return fields | {"summary_skips_padding": True, "uses_segment_ids": True}
