"""The weight map for Transformer-XL's TensorFlow checkpoints."""

from typing import Any

import torch
from torch import Tensor

from ..modeling.attention.relative import frequencies
from ..modeling.transfo_xl.config import TransfoXLConfig
from ..modeling.transfo_xl.heads import TransfoXLLMHeadModel
from .checkpoint import Checkpoint, ConversionError, Converted, Settings

EMBEDDING, SOFTMAX = "transformer/adaptive_embed", "transformer/adaptive_softmax"
LAYER_NAMES = {
    "rel_attn/qkv/kernel": "dec_attn.qkv_net.weight",
    "rel_attn/r/kernel": "dec_attn.r_net.weight",
    "rel_attn/o/kernel": "dec_attn.o_net.weight",
    "rel_attn/LayerNorm/gamma": "dec_attn.layer_norm.weight",
    "rel_attn/LayerNorm/beta": "dec_attn.layer_norm.bias",
    "ff/layer_1/kernel": "pos_ff.CoreNet.0.weight",
    "ff/layer_1/bias": "pos_ff.CoreNet.0.bias",
    "ff/layer_2/kernel": "pos_ff.CoreNet.3.weight",
    "ff/layer_2/bias": "pos_ff.CoreNet.3.bias",
    "ff/LayerNorm/gamma": "pos_ff.layer_norm.weight",
    "ff/LayerNorm/beta": "pos_ff.layer_norm.bias",
}
ARITHMETIC: dict[str, Any] = {"layer_norm_epsilon": 1e-12, "window_follows_memory": True, "zero_init_mems": True}
LENGTHS = ("tgt_len", "mem_len", "clamp_len", "same_length")
# By layers, width, heads, inner width and cutoffs: the name and the evaluation settings in the order of LENGTHS.
RELEASED: dict[tuple[Any, ...], tuple[str | None, tuple[Any, ...]]] = {
    (18, 1024, 16, 4096, (20_000, 40_000, 200_000)): ("the released WikiText-103 model", (128, 1600, 1000, True)),
    (24, 1280, 16, 8192, (60_000, 100_000, 640_000)): ("the released One Billion Word model", (32, 128, -1, True)),
    (24, 1024, 8, 3072, ()): ("the released enwik8 or text8 model", (128, 3800, 1000, True)),
}
UNKNOWN_MODEL = (None, (128, 512, -1, False))


def from_tensorflow(checkpoint: Checkpoint, settings: Settings) -> Converted:
    sizes = _sizes(checkpoint)
    key = (*(sizes[name] for name in ("n_layer", "d_model", "n_head", "d_inner")), tuple(sizes["cutoffs"]))
    settings.recognised, lengths = RELEASED.get(key, UNKNOWN_MODEL)
    chosen = {name: settings.choose(name, value) for name, value in zip(LENGTHS, lengths, strict=True)}
    config = TransfoXLConfig(**sizes, **chosen, **ARITHMETIC)

    weights = {"transformer.pos_emb.inv_freq": frequencies(config.d_model), **_adaptive_weights(checkpoint, config)}
    for layer in range(config.n_layer):
        for old, new in LAYER_NAMES.items():
            take = checkpoint.take_transposed if old.endswith("kernel") else checkpoint.take
            weights[f"transformer.layers.{layer}.{new}"] = take(f"transformer/layer_{layer}/{old}")
    for name in ("r_w_bias", "r_r_bias"):
        bias = checkpoint.take(f"transformer/{name}")
        if config.untie_r:
            weights |= {f"transformer.layers.{i}.dec_attn.{name}": row.clone() for i, row in enumerate(bias)}
        else:
            weights[f"transformer.{name}"] = bias
    return Converted(TransfoXLLMHeadModel, config, weights)


def _tables(checkpoint: Checkpoint) -> list[str]:
    count = checkpoint.count(EMBEDDING + "/cutoff_{}/lookup_table")
    return [f"{EMBEDDING}/cutoff_{index}" for index in range(count)] or [EMBEDDING]


def _sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that the shapes reveal."""
    tables = _tables(checkpoint)
    rows, widths = zip(*(checkpoint.shape(f"{table}/lookup_table", 2) for table in tables), strict=True)
    clusters = range(checkpoint.count(SOFTMAX + "/cutoff_{}/b"))
    cluster_sizes = [checkpoint.shape(f"{SOFTMAX}/cutoff_{index}/b", 1)[0] for index in clusters]
    d_model, d_inner = checkpoint.shape("transformer/layer_0/ff/layer_1/kernel", 2)
    untie_r = len(checkpoint.shape("transformer/r_w_bias")) == 3
    n_head, d_head = checkpoint.shape("transformer/r_w_bias", 3 if untie_r else 2)[-2:]
    return {
        "vocab_size": sum(rows),
        "cutoffs": [sum(cluster_sizes[:index]) for index in clusters[1:]],
        "div_val": 1 if tables == [EMBEDDING] else div_val_of(widths),
        "d_embed": widths[0],
        "d_model": d_model,
        "d_inner": d_inner,
        "n_head": n_head,
        "d_head": d_head,
        "n_layer": checkpoint.count("transformer/layer_{}/rel_attn/qkv/kernel"),
        "untie_r": untie_r,
        # A softmax without a projection of its own uses the embedding's, if that has one.
        "tie_projs": [
            f"{SOFTMAX}/cutoff_{index}/proj" not in checkpoint and f"{tables[index % len(tables)]}/proj_W" in checkpoint
            for index in clusters or [0]
        ],
    }


def div_val_of(widths: tuple[int, ...]) -> int:
    for div_val in range(2, max(widths[0], 2) + 1):
        if all(width == widths[0] // div_val**index for index, width in enumerate(widths)):
            return div_val
    raise ConversionError(f"No div_val gives the embedding widths {list(widths)}.")


def _adaptive_weights(checkpoint: Checkpoint, config: TransfoXLConfig) -> dict[str, Tensor]:
    def projection(name: str) -> Tensor:
        # With proj_same_dim off, a cluster as wide as the model has no projection. The stock format needs one.
        return checkpoint.take_transposed(name) if name in checkpoint else torch.eye(config.d_model)

    projected, weights = config.div_val > 1 or config.d_embed != config.d_model, {}
    tables = _tables(checkpoint)
    for index, table in enumerate(tables):
        weights[f"transformer.word_emb.emb_layers.{index}.weight"] = checkpoint.take(f"{table}/lookup_table")
        if projected:
            weights[f"transformer.word_emb.emb_projs.{index}"] = projection(f"{table}/proj_W")
    for index, tied in enumerate(config.tie_projs or []):
        if projected and not tied:
            weights[f"crit.out_projs.{index}"] = projection(f"{SOFTMAX}/cutoff_{index}/proj")
    if f"{SOFTMAX}/bias" in checkpoint:
        return weights | {"crit.out_layers.0.bias": checkpoint.take(f"{SOFTMAX}/bias")}
    biases = [checkpoint.take(f"{SOFTMAX}/cutoff_{index}/b") for index in range(len(config.clusters))]
    for index, bias in enumerate(biases if len(tables) > 1 else [torch.cat(biases)]):
        weights[f"crit.out_layers.{index}.bias"] = bias
    weights["crit.cluster_weight"] = checkpoint.take(f"{SOFTMAX}/cutoff_0/cluster_W")
    weights["crit.cluster_bias"] = checkpoint.take(f"{SOFTMAX}/cutoff_0/cluster_b")
    return weights
