"""The weight map for the PyTorch checkpoints of NVIDIA's DeepLearningExamples, such as `checkpoint_best.pt`."""

import re
from typing import Any

import torch

from ..modeling.transfo_xl.config import TransfoXLConfig
from .checkpoint import Checkpoint, ConversionError, Converted, Settings
from .transfo_xl_pytorch import from_authors_names, refuse_other_variants
from .transfo_xl_tensorflow import LENGTHS

SAME_FIELDS = ("n_layer", "n_head", "d_model", "d_head", "d_inner", "div_val", "pre_lnorm", "dropout", "dropatt")
_OUTPUT_LAYER = re.compile(r"crit\.out_layers_(weight|bias)e?s\.(\d+)")


def from_nvidia(checkpoint: Checkpoint, stored: dict[Any, Any], settings: Settings) -> Converted:
    """`stored` is the checkpoint's `model_config`, the arguments that its model was built with."""

    def field(name: str, kind: Any = object) -> Any:
        if name not in stored or not isinstance(stored[name], kind):
            raise ConversionError(f"This is not a checkpoint of NVIDIA's code: its model_config has no {name}.")
        return stored[name]

    refuse_other_variants(lambda name: field(name, int))
    known = {*SAME_FIELDS, *LENGTHS, "n_token", "d_embed", "cutoffs", "tie_weight", "tie_projs", "dtype", "adapt_inp"}
    if others := sorted(map(str, stored.keys() - known - {"attn_type", "ext_len", "sample_softmax"})):
        raise ConversionError(f"This fork of NVIDIA's code has the setting {others[0]}, which is not supported.")
    lengths = {name: settings.choose(name, field(name, int), stored=True) for name in LENGTHS}
    if lengths["same_length"] and lengths["mem_len"] > 0 and "crit.out_layers_biases.0" in checkpoint:
        # The version that renamed the output layers also widened the window.
        lengths["mem_len"] += 1
        settings.notes.append(
            f"With same_length, NVIDIA's code sees mem_len + 1 keys, so mem_len is {lengths['mem_len']} here."
        )
    d_embed = field("d_embed") or field("d_model")
    is_projected = field("div_val") != 1 or d_embed != field("d_model")
    config = TransfoXLConfig(
        **{name: field(name) for name in SAME_FIELDS},
        **lengths,
        vocab_size=field("n_token"),
        d_embed=d_embed,
        cutoffs=field("cutoffs", list),
        tie_word_embeddings=field("tie_weight"),
        tie_projs=[bool(tied and is_projected) for tied in field("tie_projs", list)],
        untie_r=False,
        zero_init_mems=False,
    )
    weights = {_OUTPUT_LAYER.sub(r"crit.out_layers.\2.\1", name): checkpoint.take(name) for name in checkpoint.tensors}
    for name in list(weights):  # The softmax lists the embedding's projections again. One that differs is reported.
        twin = name.replace("crit.shared_out_projs", "word_emb.emb_projs")
        if twin != name and twin in weights and torch.equal(weights[name], weights[twin]):
            del weights[name]
    return from_authors_names(config, weights)
