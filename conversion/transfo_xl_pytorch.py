"""The weight maps for the authors' `model.pt` and for transformers 4's folders, which nearly agree with ours."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..modeling.transfo_xl.config import TransfoXLConfig
from ..modeling.transfo_xl.heads import TransfoXLForSequenceClassification, TransfoXLLMHeadModel
from ..modeling.transfo_xl.model import TransfoXLModel
from .checkpoint import Checkpoint, ConversionError, Converted, Settings
from .transfo_xl_tensorflow import LENGTHS
from .transformers_folder import read_json

_LAYER_BIAS = re.compile(r"layers\.\d+\.dec_attn\.(r_[wr]_bias)$")


def from_authors(checkpoint: Checkpoint, modules: dict[str, dict[Any, Any]], settings: Settings) -> Converted:
    """A whole pickled `MemTransformerLM`, whose attributes are its settings."""

    def attribute(module: str, name: str, kind: Any = int) -> Any:
        value = modules.get(module, {}).get(name)
        if not isinstance(value, kind):
            raise ConversionError(
                f"This is no whole model of the authors' PyTorch code, and no checkpoint of NVIDIA's: it has no "
                f"setting {name}. A bare state dict does not say how its model computes."
            )
        return value

    refuse_other_variants(lambda name: attribute("", name))

    def shared(first: str, second: str) -> bool:
        tensors = checkpoint.tensors
        return first in tensors and second in tensors and tensors[first].identity == tensors[second].identity

    cutoffs, div_val = attribute("word_emb", "cutoffs", list)[:-1], attribute("word_emb", "div_val")
    config = TransfoXLConfig(
        **{name: attribute("", name) for name in ("d_embed", "d_model", "n_head", "d_head")},
        **{name: settings.choose(name, attribute("", name), stored=True) for name in LENGTHS},
        vocab_size=attribute("", "n_token"),
        n_layer=checkpoint.count("layers.{}.dec_attn.qkv_net.weight"),
        cutoffs=cutoffs,
        div_val=div_val,
        d_inner=attribute("layers.0.pos_ff", "d_inner"),
        pre_lnorm=attribute("layers.0.dec_attn", "pre_lnorm", bool),
        layer_norm_epsilon=attribute("layers.0.dec_attn.layer_norm", "eps", float),
        dropout=attribute("drop", "p", (int, float)),
        dropatt=attribute("layers.0.dec_attn.dropatt", "p", (int, float)),
        tie_word_embeddings=shared("crit.out_layers.0.weight", "word_emb.emb_layers.0.weight"),
        tie_projs=[
            shared(f"crit.out_projs.{index}", f"word_emb.emb_projs.{index if div_val > 1 else 0}")
            for index in range(len(cutoffs) + 1)
        ],
        untie_r=False,
        zero_init_mems=False,
    )
    # These have one value in all of the authors' models. A fork may have changed one, and so may damage to the file.
    fixed = {"scale": config.d_head**-0.5, "emb_scale": config.d_model**0.5, "eps": config.layer_norm_epsilon}
    fixed |= {"pre_lnorm": config.pre_lnorm, "n_head": config.n_head, "div_val": div_val}
    for module, attributes in modules.items():
        for name in fixed.keys() & attributes.keys():
            if not (isinstance(attributes[name], (int, float)) and math.isclose(attributes[name], fixed[name])):
                raise ConversionError(f"The model's {module} has another {name} than the authors' code gives it.")
    if attribute("crit", "cutoffs", list) != [*cutoffs, config.vocab_size]:
        raise ConversionError("The model's softmax has other cutoffs than its embedding.")
    return from_authors_names(config, {name: checkpoint.take(name) for name in checkpoint.tensors})


def refuse_other_variants(setting: Callable[[str], int]) -> None:
    for name in ("attn_type", "ext_len"):
        if setting(name):
            raise ConversionError(f"The model has {name} {setting(name)}, and only 0 is supported.")
    if setting("sample_softmax") > 0:
        raise ConversionError("The model has a sampled softmax (sample_softmax), which is not supported.")


def from_authors_names(config: TransfoXLConfig, tensors: dict[str, Tensor]) -> Converted:
    weights = {name if name.startswith("crit.") else f"transformer.{name}": tensor for name, tensor in tensors.items()}
    for name in {"crit.cluster_weight", "crit.cluster_bias"} & weights.keys():
        weights[name] = weights[name].flip(0)  # That code counts the tails from the end of the head.
    return Converted(TransfoXLLMHeadModel, config, weights)


def from_transformers(checkpoint: Checkpoint, folder: Path, settings: Settings) -> Converted:
    fields = read_json(folder / "config.json")
    for stale in ("auto_map", "torch_dtype", "dtype", "transformers_version", "_name_or_path", "model_type"):
        fields.pop(stale, None)
    config = TransfoXLConfig(**fields)
    for name in LENGTHS:
        setattr(config, name, settings.choose(name, getattr(config, name), stored=True))
    config.validate()
    weights = {name: checkpoint.take(name) for name in checkpoint.tensors}
    if not config.untie_r:
        _drop_repeated_biases(weights)
    if "score.weight" in weights:
        return Converted(TransfoXLForSequenceClassification, config, weights)
    return Converted(TransfoXLLMHeadModel if "crit.out_layers.0.bias" in weights else TransfoXLModel, config, weights)


def _drop_repeated_biases(weights: dict[str, Tensor]) -> None:
    """A state dict lists shared biases in every layer. One that differs is left, to be reported as unexpected."""
    for name in list(weights):
        shared = _LAYER_BIAS.sub(r"\1", name)
        if shared != name and torch.equal(weights.setdefault(shared, weights[name]), weights[name]):
            del weights[name]
