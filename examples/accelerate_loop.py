"""Go on training a Transformer-XL in a plain accelerate loop, on one process or several.

torchrun --nproc-per-node 2 examples/accelerate_loop.py --model model --train-file train.txt --output-dir tuned
"""

import argparse

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

from transformers_xl import Corpus, MemoryCarrier, NextTokenObjective, Streams

parser = argparse.ArgumentParser()
for name in ("--model", "--train-file", "--output-dir"):
    parser.add_argument(name, required=True)
arguments = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.accelerator.is_available())
tokenizer, model = AutoTokenizer.from_pretrained(arguments.model), AutoModelForCausalLM.from_pretrained(arguments.model)
with accelerator.main_process_first():
    corpus = Corpus.from_file(arguments.train_file, tokenizer)

# Each process and accumulation step has a lane: its own streams, with their own memory.
lanes = accelerator.num_processes * accelerator.gradient_accumulation_steps
streams = Streams(corpus, NextTokenObjective(tgt_len=64), batch_size=4, lanes=lanes)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer, loader = accelerator.prepare(model.train(), optimizer, streams.loader())

carrier = MemoryCarrier()
for batch in loader:
    with accelerator.accumulate(model):
        loss = carrier(model, batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

accelerator.print({"loss": loss.item()})
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(arguments.output_dir)
    tokenizer.save_pretrained(arguments.output_dir)
accelerator.end_training()
