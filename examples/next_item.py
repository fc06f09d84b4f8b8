"""A next-item recommender, trained by the plain Trainer on separate sessions that are longer than a segment.

The sessions are made up. A shopper keeps to a few departments, and goes through the items of each in order. So the next
item depends on the last visit to its department, which often lies in an earlier segment.

python examples/next_item.py --output-dir recommender
"""

import random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from transformers_xl import TransfoXLConfig, TransfoXLLMHeadModel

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

sizes = {"d_model": 48, "d_embed": 48, "n_layer": 2, "n_head": 4, "d_head": 12, "d_inner": 96}
memory = {"segment_len": 4, "mem_len": 16, "zero_init_mems": False, "same_length": False}
training = {"pre_lnorm": True, "dropout": 0.0, "init_std": 0.15}
config = TransfoXLConfig(vocab_size=1 + DEPARTMENTS * ITEMS_IN_EACH, **sizes, **memory, **training)
model = TransfoXLLMHeadModel(config)
trainer = Trainer(model, arguments, collate, [session() for _ in range(10_000)])
trainer.train()
trainer.save_model()

held_out = [session()["input_ids"] for _ in range(300)]
history = collate([{"input_ids": items[:-1]} for items in held_out])
rows, last = torch.arange(len(held_out)), history["attention_mask"].sum(dim=1) - 1
for mem_len in (config.mem_len, 0):
    with torch.no_grad():
        inputs = {name: history[name].to(model.device) for name in ("input_ids", "attention_mask")}
        offered = model.eval()(**inputs, mem_len=mem_len).logits[rows, last].topk(3).indices.tolist()
    hits = sum(items[-1] in three for items, three in zip(held_out, offered, strict=True))
    print(f"With a memory of {mem_len}, the hit rate of three suggestions is {hits / len(held_out):.2f}")
