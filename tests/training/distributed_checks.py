"""What `test_distributed.py` runs on one process and on two. The first process writes the results."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from every_head import HEADS, labelled
from helpers import tiny, tokens
from torch.distributed.fsdp import fully_shard

import transformers_xl as xl

folder, processes = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", 1))
accumulation = int(sys.argv[2])
results = {}
for job, options in (
    (xl.train, {"preset": "transfo-xl-tiny", "tgt_len": 8}),
    (xl.pretrain, {"preset": "xlnet-tiny", "seq_len": 24, "vocab_size": 70}),
):
    output = folder / f"{job.__name__}-{processes}"
    report = job(
        **options,
        train_file=folder / "text.txt",
        validation_file=folder / "valid.txt",
        output_dir=output,
        max_steps=6,
        per_device_train_batch_size=8 // processes // accumulation,
        gradient_accumulation_steps=accumulation,
        per_device_eval_batch_size=4 // processes,
        logging_steps=1,
        config_overrides={"dropout": 0.0, "d_model": 32},
    )
    if processes > 1:
        torch.distributed.barrier()
    history = json.loads((output / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    results[job.__name__] = [entry["loss"] for entry in history] + [report["loss"]]
    results[f"{job.__name__} evaluation"] = [
        xl.evaluate_file(output, folder / "text.txt", batch_size=size, dynamic=dynamic)[key]
        for size, dynamic in ((1, False), (3, False), (3, True))
        for key in ("loss", "tokens")
    ]
rows = {
    "train_file": folder / "rows.csv",
    "validation_file": folder / "valid.csv",
    "output_dir": folder / f"tuned-{processes}",
}
results["finetune"] = xl.finetune(
    task="classification", model=folder / "pretrain-1", max_steps=2, learning_rate=0.0, **rows
)["loss"]

for cls in HEADS if processes > 1 else ():  # DDP raises on the second step if a parameter got no gradient.
    wrapped = torch.nn.parallel.DistributedDataParallel(tiny(cls).train())
    inputs = labelled(cls, {"input_ids": tokens(2, 7)})
    inputs.pop("is_impossible", None)
    for _ in range(2):
        wrapped(**inputs).loss.backward()

for cls in (xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel):
    torch.manual_seed(0)
    model, mems, results[f"sharded {cls.__name__}"] = tiny(cls, use_mems_train=True).train(), None, []
    if processes > 1:
        layers = [module for module in model.modules() if type(module).__name__.endswith("Layer")]
        for module in (*layers, model):
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for training in (True, True, False, False, True):
        with torch.set_grad_enabled(training):
            output = model.train(training)(**labelled(cls, {"input_ids": tokens(2, 7)}), mems=mems)
        mems = output.mems
        results[f"sharded {cls.__name__}"].append(output.loss.item())
        if training:
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()

accelerator, carrier = Accelerator(cpu=True), xl.MemoryCarrier()
accelerator.register_for_checkpointing(carrier)
model, streams = (
    tiny(xl.TransfoXLLMHeadModel),
    xl.Streams(xl.Corpus.from_ids(tokens(99)), xl.NextTokenObjective(4), 2, 2),
)
first, second = streams[accelerator.process_index], streams[2 + accelerator.process_index]
carrier(model, first)
accelerator.save_state(folder / f"state-{processes}")
unbroken = carrier(model, second).loss
accelerator.wait_for_everyone()
accelerator.load_state(folder / f"state-{processes}")
assert carrier(model, second).loss == unbroken

if int(os.environ.get("RANK", 0)) == 0:
    (folder / f"results-{processes}.json").write_text(json.dumps(results))
if processes > 1:
    torch.distributed.destroy_process_group()
