"""Writes the files in this folder, and what the release that wrote them computed. See ../README.md."""

import json
import os
import pickle
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Trainer, TrainingArguments

import transformers_xl as xl

os.chdir(Path(__file__).parent)
torch.manual_seed(0)
SIZES = {"d_model": 8, "n_layer": 2, "n_head": 2, "d_head": 4, "d_inner": 8, "dropout": 0.0, "mem_len": 6}
TRANSFO_XL = SIZES | {"d_embed": 8, "cutoffs": [5, 12], "div_val": 2, "init_std": 0.3, "proj_init_std": 0.3}
XLNET = SIZES | {"initializer_range": 0.3, "summary_last_dropout": 0.0}
TEXTS, PAIRS = ["the miller sold flour, in 1901.", "a café"], ["her daughter saw coal", "sold"]
STEPS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
STEPS |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True, "adam_epsilon": 1e-4}
TEXT, TABLE = {"train_file": "../text.txt"}, {"train_file": "../table.csv", "task": "classification"}
RUNS = {
    "muon": ("train", TEXT | {"model": "TransfoXLLMHeadModel", "muon_learning_rate": 0.02, "average_last": 0.75}),
    "pretrain": ("pretrain", TEXT | {"model": "XLNetLMHeadModel", "seq_len": 16, "num_predict": 4}),
    "finetune": ("finetune", TABLE | {"model": "XLNetLMHeadModel", "layer_decay": 0.5, "weight_decay": 0.1}),
    "lora": ("finetune", TABLE | {"model": "XLNetLMHeadModel", "lora": True, "lora_rank": 2}),
    "regression": ("finetune", {"model": "XLNetLMHeadModel", "task": "regression", "train_file": "years.csv"}),
}
RUNS["muon"][1]["tgt_len"] = 6
arrays = {}

lines = Path("../text.txt").read_text(encoding="utf-8").splitlines()
rows = [f"{line}{' ' * (index // 9 % 2)},{line.split()[-2]}\n" for index, line in enumerate(lines + lines[:9])]
Path("years.csv").write_text("text,label\n" + "".join(rows), encoding="utf-8")

for cls in (xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel, xl.XLNetForSequenceClassification):
    name, is_xlnet = cls.__name__, cls.__name__.startswith("XLNet")
    tokenizer = AutoTokenizer.from_pretrained("../XLNetLMHeadModel" if is_xlnet else "../TransfoXLLMHeadModel")
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = cls(cls.config_class(**(XLNET if is_xlnet else TRANSFO_XL), **sizes)).eval()
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
    inputs = tokenizer(TEXTS, PAIRS, padding=True, padding_side="right", return_tensors="pt")
    arrays |= {f"{name}/{key}": value.clone() for key, value in inputs.items()}
    torch.save(model.state_dict(), f"{name}/state_dict.pt")
    quantized = xl.quantize(model)
    torch.save(quantized.state_dict(), f"{name}/int8.pt")
    with torch.no_grad():
        first = model(**inputs)
        arrays |= {f"{name}/output": first.logits, f"{name}/int8": quantized(**inputs).logits}
        if model.can_generate():
            first.mems.save(f"{name}/mems.safetensors")
            torch.save(first.mems, f"{name}/mems.pt")
            Path(name, "mems.pkl").write_bytes(pickle.dumps(first.mems))
            arrays[f"{name}/with_mems"] = model(**inputs, mems=first.mems).logits


def keep_the_first_half(folder, weights):
    """What is left is a run that was killed in its third step."""
    arrays.update({f"{folder}/{key}": value for key, value in load_file(weights).items()})
    for path in Path(folder).iterdir():
        if path.name != "checkpoint-2":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


for folder, (job, options) in RUNS.items():
    getattr(xl, job)(output_dir=folder, **options, **STEPS, save_total_limit=9)
    keep_the_first_half(folder, f"{folder}/model.safetensors")

model = xl.XLNetForSequenceClassification.from_pretrained("XLNetForSequenceClassification")
examples = [{"input_ids": [9 + index, 10, 11 + index, 4, 3], "labels": index % 2} for index in range(8)]
Trainer(model, TrainingArguments("trainer", **STEPS), train_dataset=examples).train()
keep_the_first_half("trainer", "trainer/checkpoint-4/model.safetensors")

for path in Path().glob("*/**/*.py"):
    path.write_text("# The code that was saved here is left out.\n")
save_file({name: array.contiguous() for name, array in arrays.items()}, "expected.safetensors")
expected = {"texts": TEXTS, "pairs": PAIRS, "jobs": {folder: job for folder, (job, _) in RUNS.items()}}
expected |= {"trainer": {"arguments": STEPS, "examples": examples}}
Path("expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")
