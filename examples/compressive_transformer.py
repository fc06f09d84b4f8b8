"""The Compressive Transformer of Rae et al. (arXiv 1911.05507): old states are compressed instead of being dropped.

It is compared with a Transformer-XL that has as many memory slots. The task is to name a key that lies 48 to 63
tokens back. Two layers with 16 plain slots, and segments of 16, reach back 47 tokens at most.

python examples/compressive_transformer.py --output-dir compressive
"""

import random

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, HfArgumentParser, TrainingArguments, set_seed

from transformers_xl import (
    Corpus,
    MemoryTrainer,
    NextTokenObjective,
    TransfoXLConfig,
    TransfoXLLMHeadModel,
    TransfoXLModel,
)


class CompressiveConfig(TransfoXLConfig):
    model_type = "compressive-transfo-xl"  # So that nothing loads these weights into a model with the plain memory.
    compressed_len: int = 8  # Of the `mem_len` slots. The others hold the latest states.
    compression_rate: int = 8


class CompressiveModel(TransfoXLModel):
    """A layer's memory is `compressed_len` slots, which start as zeros, and then its latest states."""

    config: CompressiveConfig

    def __init__(self, config: CompressiveConfig) -> None:
        super().__init__(config)
        # The paper's convolution, whose stride is its width. It learns from the later segments of a step.
        self.compressors = nn.ModuleList(
            nn.Linear(config.compression_rate * config.d_model, config.d_model) for _ in range(config.n_layer)
        )
        self.post_init()

    def update_memory(self, layer: int, memory: Tensor, states: Tensor, mem_len: int | None) -> Tensor:
        (batch, _, width), slots, rate = states.shape, self.config.compressed_len, self.config.compression_rate
        if mem_len is None or mem_len < slots + rate - 1:
            raise ValueError(f"This memory needs a mem_len of at least {slots + rate - 1}, not {mem_len}.")
        compressed = memory[:, :slots] if memory.shape[1] else states.new_zeros(batch, slots, width)
        latest = torch.cat([memory[:, slots:], states], dim=1)
        groups = max(0, -((mem_len - slots - latest.shape[1]) // rate))  # As few as make the rest fit.
        added = self.compressors[layer](latest[:, : groups * rate].reshape(batch, groups, rate * width))
        return torch.cat([torch.cat([compressed, added], dim=1)[:, -slots:], latest[:, groups * rate :]], dim=1)


class CompressiveTransformer(TransfoXLLMHeadModel):
    config: CompressiveConfig

    def __init__(self, config: CompressiveConfig) -> None:
        super().__init__(config)
        self.transformer = CompressiveModel(config)
        self.post_init()


AutoConfig.register(CompressiveConfig.model_type, CompressiveConfig)
AutoModelForCausalLM.register(CompressiveConfig, CompressiveTransformer)

QUESTION, BLANK, KEYS = 0, 1, range(2, 10)


def episodes(count: int) -> Tensor:
    """One stream. Each episode is a run of one key, blanks, the question, and the token that stands for that key."""
    ids = []
    for key in random.choices(KEYS, k=count):
        ids += [*[key] * 8, *[BLANK] * random.randint(47, 55), QUESTION, key + len(KEYS)]
    return torch.tensor(ids)


class OnlyAnswers(NextTokenObjective):
    """The other tokens are trivial or random, and their gradients would drown those of the few answers."""

    def batch(self, *where: object) -> dict:
        batch = super().batch(*where)
        return batch | {"shift_labels": batch["shift_labels"].where(batch["input_ids"] == QUESTION, -100)}


@torch.no_grad()
def accuracy(model: TransfoXLLMHeadModel, ids: Tensor) -> float:
    ids = ids.to(model.device)
    guesses = model.eval()(ids[None], segment_len=model.config.tgt_len).logits[0].argmax(dim=-1)
    return (guesses[:-1] == ids[1:])[ids[:-1] == QUESTION].float().mean().item()


if __name__ == "__main__":
    parser = HfArgumentParser([TrainingArguments])
    parser.set_defaults(learning_rate=1e-2, max_steps=250, per_device_train_batch_size=16, save_strategy="no")
    (arguments,) = parser.parse_args_into_dataclasses()
    sizes = {"d_model": 32, "d_embed": 32, "n_layer": 2, "n_head": 2, "d_head": 16, "d_inner": 64}
    memory = {"tgt_len": 16, "mem_len": 16, "zero_init_mems": False, "same_length": False}
    training = {"pre_lnorm": True, "dropout": 0.0, "init_std": 0.1}
    set_seed(arguments.seed)
    corpus, held_out, results = Corpus.from_ids(episodes(10_000)), episodes(200), {}
    for config_class in (TransfoXLConfig, CompressiveConfig):
        config = config_class(vocab_size=KEYS.stop + len(KEYS), eos_token_id=None, **sizes, **memory, **training)
        model, objective = AutoModelForCausalLM.from_config(config), OnlyAnswers(16, segments_per_step=8)
        MemoryTrainer(model, arguments, train_dataset=corpus, objective=objective).train()
        results[config.model_type] = accuracy(model, held_out)
    model.save_pretrained(arguments.output_dir)
    for name, right in results.items():
        print(f"{name}: the share of right answers is {right:.2f}")
