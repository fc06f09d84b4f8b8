"""The work that `speed.py` times. Widths and vocabularies are the real ones; `layers` says where depth is not."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import transformers_xl as xl
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.options import DataOptions
from transformers_xl.tasks.splits import TaskData

XLNET_BASE = {"d_model": 768, "n_head": 12, "d_inner": 3072, "mem_len": None}
TRANSFO_XL_BASE = {"d_model": 410, "d_embed": 410, "n_head": 10, "d_head": 41, "d_inner": 2100, "div_val": 1}
TRANSFO_XL_BASE |= {"mem_len": 150, "same_length": False, "clamp_len": -1}
Batches = list[dict[str, Any]]


@dataclass(frozen=True)
class Data:
    mrpc: Path | None
    tokenizer: str


@dataclass(frozen=True)
class Workload:
    title: str
    kind: str
    batches: Callable[[Data], Batches]
    model_class: str
    config: dict[str, Any]
    layers: int
    carries_memory: bool = False
    also: tuple[str, ...] = ()
    """More variants: `int8`, `bfloat16`, stock XLNet in another runtime, or a stock `gpt2` of the same size."""
    new_tokens: int = 10
    setup: str | None = None
    """`lora` or `checkpointing`."""

    @property
    def is_xlnet(self) -> bool:
        return self.model_class.startswith("XLNet")


def words(batch: int, length: int, count: int = 1) -> Batches:
    """WikiText-103 ids with Zipf's frequencies, so that each cluster of the softmax gets a realistic share."""
    segments = [(267_735 ** torch.rand(batch, length)).long() - 1 for _ in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in segments]


def pairs(batch: int, length: int, labelled: bool = False) -> Batches:
    inputs = {"input_ids": torch.randint(9, 32_000, (batch, length))}
    inputs["token_type_ids"] = (torch.arange(length) >= length // 2).long().repeat(batch, 1)
    inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
    return [inputs | ({"labels": torch.arange(batch) % 2} if labelled else {})]


def mrpc(data: Data, count: int, labelled: bool) -> Batches:
    """The first batches of 32 of MRPC's development set, each padded to its longest pair."""
    rows = TaskData(TASKS["mrpc"], DataOptions(data_dir=data.mrpc)).read("validation", 32 * count)[""].examples
    tokenizer, batches = xl.XLNetTokenizer.from_pretrained(data.tokenizer), []
    for first in range(0, len(rows), 32):
        texts = [
            list(own) for own in zip(*((*row.texts, *row.labels) for row in rows[first : first + 32]), strict=True)
        ]
        labels = {"labels": torch.tensor(list(map(int, texts[2])))} if labelled else {}
        batches.append(dict(tokenizer(*texts[:2], padding=True, return_tensors="pt")) | labels)
    return batches


def pretraining(data: Data) -> Batches:
    collator = xl.PermutationCollator(xl.XLNetTokenizer.from_pretrained(data.tokenizer), num_predict=85, reuse_len=256)
    (inputs,) = pairs(2, 512)
    return [collator([{name: rows[index] for name, rows in inputs.items()} for index in range(2)])]


_PRETRAINING = XLNET_BASE | {"mem_len": 384, "reuse_len": 256, "use_mems_train": True, "bi_data": True}
_transfo_xl = partial(Workload, model_class="TransfoXLLMHeadModel", config={}, layers=18)
_encoder = partial(Workload, model_class="XLNetModel", config=XLNET_BASE, layers=12)
_classifier = partial(_encoder, model_class="XLNetForSequenceClassification")
_xlnet_lm = partial(_encoder, model_class="XLNetLMHeadModel")
_SMALL = {"vocab_size": 32_000, "d_model": 256, "n_head": 4, "d_inner": 1024, "mem_len": 256}
_SMALL_TRANSFO_XL = _SMALL | {"d_embed": 256, "d_head": 64, "cutoffs": [1000], "div_val": 1}
_small = partial(Workload, kind="generation", batches=lambda _: pairs(1, 256), layers=6, also=("gpt2",), new_tokens=30)
INT8 = ("int8",)
ENCODER_VARIANTS = ("int8", "bfloat16", "onnxruntime", "openvino")
WORKLOADS = {
    "xl-eval": _transfo_xl(
        "Transformer-XL large, evaluation, segment 128, memory 1600",
        "inference",
        lambda _: words(1, 128, count=4),
        carries_memory=True,
    ),
    "xl-generate": _transfo_xl(
        "Transformer-XL large, generation, per token", "generation", lambda _: words(1, 8), also=INT8
    ),
    "xl-train": _transfo_xl(
        "Transformer-XL base, training step, 4 x 150",
        "training",
        lambda _: words(4, 150),
        config=TRANSFO_XL_BASE,
        layers=16,
        carries_memory=True,
    ),
    "xl-small": _small(
        "Transformer-XL 6 x 256, generation, per token", model_class="TransfoXLLMHeadModel", config=_SMALL_TRANSFO_XL
    ),
    "xl-loop": _transfo_xl(
        "Transformer-XL 6 x 256, a plain `mems` loop, per token",
        "inference",
        lambda _: [{"input_ids": ids} for ids in torch.randint(32_000, (100, 1, 1))],
        config=_SMALL_TRANSFO_XL,
        layers=6,
        carries_memory=True,
    ),
    "8x128": _encoder("XLNet-base inference, 8 x 128", "inference", lambda _: pairs(8, 128), also=ENCODER_VARIANTS),
    "2x512": _encoder("XLNet-base inference, 2 x 512", "inference", lambda _: pairs(2, 512), also=ENCODER_VARIANTS),
    "mrpc": _classifier(
        "XLNet-base classification, MRPC batch of 32", "inference", lambda data: mrpc(data, 2, False), also=INT8
    ),
    "mrpc-train": _classifier(
        "XLNet-base fine-tuning step, MRPC batch of 32", "training", lambda data: mrpc(data, 1, True)
    ),
    "mrpc-lora": _classifier("The same with LoRA", "training", lambda data: mrpc(data, 1, True), setup="lora"),
    "mrpc-checkpointing": _classifier(
        "The same with gradient checkpointing", "training", lambda data: mrpc(data, 1, True), setup="checkpointing"
    ),
    "2x512-train": _classifier("XLNet-base fine-tuning step, 2 x 512", "training", lambda _: pairs(2, 512, True)),
    "pretrain": _xlnet_lm(
        "XLNet-base pretraining step, 2 x 512, memory 384, 85 targets",
        "training",
        pretraining,
        config=_PRETRAINING,
        layers=6,
        carries_memory=True,
    ),
    "generate": _xlnet_lm(
        "XLNet-base generation after 512 tokens, per token", "generation", lambda _: pairs(1, 512), also=INT8
    ),
    "small": _small("XLNet 6 x 256, generation, per token", model_class="XLNetLMHeadModel", config=_SMALL),
    "3000": _encoder(
        "XLNet-base inference, 1 x 3,000", "inference", lambda _: pairs(1, 3000), also=("int8", "bfloat16")
    ),
    "4096": _encoder("XLNet-base inference, 1 x 4,096", "inference", lambda _: pairs(1, 4096), layers=2),
}
