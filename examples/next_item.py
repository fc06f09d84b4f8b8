"""A next-item recommender, trained by the plain Trainer on separate sessions that are longer than a segment.

The sessions are made up. A shopper keeps to a few departments, and goes through the items of each in order. So the next
item depends on the last visit to its department, which often lies in an earlier segment.

python examples/next_item.py --output-dir recommender
"""

import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from transformers_xl import TransfoXLConfig, TransfoXLLMHeadModel, evaluate_file

DEPARTMENTS, ITEMS_IN_EACH, PAD = 8, 5, 0


def session() -> dict[str, list[int]]:
    shelves = {department: random.randrange(ITEMS_IN_EACH) for department in random.sample(range(DEPARTMENTS), 3)}
    items = []
    for department in random.choices(list(shelves), k=random.randint(12, 28)):
        shelves[department] = (shelves[department] + 1) % ITEMS_IN_EACH
        items.append(1 + department * ITEMS_IN_EACH + shelves[department])
    return {"input_ids": items}


def collate(sessions: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in sessions], batch_first=True, padding_value=PAD)
    return {"input_ids": ids, "attention_mask": ids != PAD, "labels": ids}


parser = HfArgumentParser([TrainingArguments])
parser.set_defaults(learning_rate=5e-3, max_steps=300, per_device_train_batch_size=32, save_strategy="no")
(arguments,) = parser.parse_args_into_dataclasses()
set_seed(arguments.seed)

sizes = {"d_model": 48, "d_embed": 48, "n_layer": 2, "n_head": 4, "d_head": 12, "d_inner": 96, "div_val": 1}
memory = {"segment_len": 4, "mem_len": 16, "zero_init_mems": False, "same_length": False}
training = {"pre_lnorm": True, "dropout": 0.0, "init_std": 0.15}
config = TransfoXLConfig(vocab_size=1 + DEPARTMENTS * ITEMS_IN_EACH, **sizes, **memory, **training)
sessions = [session() for _ in range(10_000)]
trainer = Trainer(TransfoXLLMHeadModel(config), arguments, collate, sessions)
trainer.train()
trainer.save_model()

# The baseline offers the most popular items to everybody. As a model, it is an output layer with only a bias.
baseline = TransfoXLLMHeadModel(config).requires_grad_(False)
bought = torch.tensor([item for row in sessions for item in row["input_ids"]])
baseline.get_output_embeddings().weight.zero_()
baseline.get_output_embeddings().bias.copy_(bought.bincount(minlength=config.vocab_size).log1p())

with TemporaryDirectory() as folder:
    baseline.save_pretrained(folder)
    held_out = Path(folder, "sessions.jsonl")
    held_out.write_text("".join(json.dumps(session()) + "\n" for _ in range(300)))
    for name, model, mem_len in [
        ("With memory", arguments.output_dir, config.mem_len),
        ("Without memory", arguments.output_dir, 0),
        ("Most popular", folder, 0),
    ]:
        results = evaluate_file(model, held_out, top_k=3, mem_len=mem_len, reset_documents=True)
        print(f"{name:15}", *(f"{metric} {results[metric]:.2f}" for metric in ("recall_at_3", "mrr_at_3", "ndcg_at_3")))
