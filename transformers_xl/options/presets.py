"""Model sizes with their training recipes. The papers' come from the authors' scripts."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    model_type: str
    config: dict[str, Any]
    training: dict[str, Any]
    """Defaults for `TrainingArguments`."""
    data: dict[str, Any] = field(default_factory=dict)
    """Defaults for the options of `train` or `pretrain`."""


def _transfo_xl(
    shape: tuple[int, int, int, int, int],
    lengths: tuple[int, int],
    data: dict[str, Any],
    training: dict[str, Any],
    **config: Any,
) -> Preset:
    """`shape` is layers, width, heads, head width and inner width; `lengths` is segment and memory."""
    sizes = dict(zip(("n_layer", "d_model", "n_head", "d_head", "d_inner"), shape, strict=True))
    plain = {"d_embed": sizes["d_model"], "cutoffs": [], "div_val": 1, "clamp_len": -1, "same_length": False}
    memory = {"tgt_len": lengths[0], "mem_len": lengths[1], "zero_init_mems": False}
    recipe = {"lr_scheduler_type": "cosine", "max_grad_norm": 0.25, "learning_rate": 2.5e-4}
    return Preset("transfo-xl", sizes | plain | memory | config, recipe | training, data)


def _tested(tgt_len: int, mem_len: int, clamp_len: int) -> dict[str, int]:
    """The settings with which the authors measured a model's score."""
    return {"tgt_len": tgt_len, "mem_len": mem_len, "clamp_len": clamp_len, "same_length": True}


def _steps(batch: int, steps: int, warmup: int, per_device: int, **others: object) -> dict[str, Any]:
    """The authors' total batch, reached by accumulation."""
    sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": batch // per_device}
    return sizes | {"max_steps": steps, "warmup_steps": warmup, "save_steps": 4000} | others


def _epochs(batch: int, epochs: int, learning_rate: float, weight_decay: float) -> dict[str, Any]:
    optimizer = {"learning_rate": learning_rate, "weight_decay": weight_decay, "adam_beta2": 0.98}
    return optimizer | {"per_device_train_batch_size": batch, "num_train_epochs": epochs, "warmup_steps": 0.05}


def _xlnet(
    layers: int, width: int, heads: int, training: dict[str, Any], data: dict[str, Any], **config: Any
) -> Preset:
    sizes = {"n_layer": layers, "d_model": width, "n_head": heads, "d_inner": 4 * width, "mem_len": 384}
    return Preset("xlnet", sizes | config, {"adam_epsilon": 1e-6} | training, data)


def _characters(unit: str, base_batch: int) -> tuple[Preset, Preset]:
    base = _transfo_xl(
        (12, 512, 8, 64, 2048),
        (512, 512),
        {"tokenizer": unit, "spelled_out": True},
        _steps(base_batch, 400_000, 0, base_batch),
        untie_r=False,
        evaluation=_tested(80, 2100, 820),
    )
    large = _transfo_xl(
        (24, 1024, 8, 128, 3072),
        (768, 768),
        {"tokenizer": unit, "spelled_out": True},
        _steps(64, 400_000, 4000, 4),
        dropout=0.15,
        dropatt=0.15,
        untie_r=False,
        evaluation=_tested(128, 3800, 1000),
    )
    return base, large


VARIED_STREAMS: dict[str, Any] = {"shuffle": True, "empty_memory_rate": 0.05}
"""In our own recipes. The authors read the same streams in each epoch."""
_WORDS = {"tokenizer": "word"}
_WIKITEXT, _BILLION = [20_000, 40_000, 200_000], [60_000, 100_000, 640_000]
_PAPER_DATA = {"seq_len": 512, "reuse_len": 256, "num_predict": 85, "vocab_size": 32_000}
_PAPER_PRETRAINING = _steps(8192, 500_000, 40_000, 8, learning_rate=4e-4, weight_decay=0.01)

PRESETS = {
    "transfo-xl-tiny": _transfo_xl(
        (2, 128, 4, 32, 512),
        (32, 32),
        _WORDS | VARIED_STREAMS,
        _epochs(32, 1, 4e-3, 0.1),
        cutoffs=[1000, 4000],
        dropout=0.05,
        pre_lnorm=True,
    ),
    "transfo-xl-ptb-small": _transfo_xl(
        (3, 192, 4, 48, 512),
        (64, 64),
        _WORDS | VARIED_STREAMS | {"eval_mem_len": 192, "muon_learning_rate": 0.01},
        _epochs(64, 17, 4e-3, 0.3) | {"lr_scheduler_type": "linear"},
        cutoffs=[1000, 4000],
        dropout=0.0,
        outer_dropout=0.3,
        init_std=0.05,
        clamp_len=64,
        pre_lnorm=True,
        evaluation={"mem_len": 192},
    ),
    "transfo-xl-ptb": _transfo_xl(
        (16, 380, 10, 38, 900),
        (70, 70),
        _WORDS | VARIED_STREAMS | {"eval_mem_len": 280, "muon_learning_rate": 0.01, "average_last": 0.25},
        _epochs(128, 60, 2e-3, 0.2),
        dropout=0.2,
        outer_dropout=0.5,
        dropatt=0.2,
        word_dropout=0.15,
        variational_dropout=True,
        clamp_len=100,
        pre_lnorm=True,
        untie_r=False,
        evaluation={"mem_len": 280},
    ),
    **dict(zip(("transfo-xl-enwik8-base", "transfo-xl-enwik8"), _characters("byte", 22), strict=True)),
    **dict(zip(("transfo-xl-text8-base", "transfo-xl-text8"), _characters("char", 24), strict=True)),
    "transfo-xl-wt103-base": _transfo_xl(
        (16, 410, 10, 41, 2100),
        (150, 150),
        _WORDS,
        _steps(60, 200_000, 0, 60),
        cutoffs=_WIKITEXT,
        evaluation=_tested(64, 640, 400),
    ),
    "transfo-xl-wt103": _transfo_xl(
        (18, 1024, 16, 64, 4096),
        (384, 384),
        _WORDS,
        _steps(128, 4_000_000, 16_000, 8),
        cutoffs=_WIKITEXT,
        div_val=4,
        dropout=0.2,
        dropatt=0.2,
        init_std=0.005,
        evaluation=_tested(128, 1600, 1000),
    ),
    "transfo-xl-lm1b": _transfo_xl(
        (24, 1280, 16, 80, 8192),
        (32, 32),
        _WORDS,
        _steps(512, 1_200_000, 30_000, 64, learning_rate=1e-4),
        cutoffs=_BILLION,
        div_val=4,
        dropout=0.05,
        dropatt=0.05,
        init_std=0.005,
        proj_share_all_but_first=False,
        evaluation=_tested(32, 128, -1),
    ),
    "xlnet-tiny": _xlnet(
        2,
        128,
        4,
        _epochs(16, 2, 2e-3, 0.01),
        {"seq_len": 64, "reuse_len": 32, "num_predict": 12, "vocab_size": 4000} | VARIED_STREAMS,
        mem_len=32,
    ),
    "xlnet-base": _xlnet(12, 768, 12, _PAPER_PRETRAINING, _PAPER_DATA),
    "xlnet-large": _xlnet(24, 1024, 16, _PAPER_PRETRAINING, _PAPER_DATA),
}


def preset_named(name: str) -> Preset:
    """`wt103` will do for `transfo-xl-wt103`."""
    preset = PRESETS.get(name.lower()) or PRESETS.get(f"transfo-xl-{name.lower()}")
    if preset is None:
        raise ValueError(f"There is no preset {name!r}. Choose from: {', '.join(PRESETS)}.")
    return preset
