"""Writes the files in this folder, and what the release that wrote them computed. See ../README.md."""

import json
import os
import shutil
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import transformers_xl as xl

os.chdir(Path(__file__).parent)
torch.manual_seed(0)
SIZES = {"d_model": 8, "n_layer": 2, "n_head": 2, "d_head": 4, "d_inner": 8, "dropout": 0.0, "mem_len": 6}
TRANSFO_XL = SIZES | {"d_embed": 8, "cutoffs": [5, 12], "div_val": 2, "init_std": 0.3, "proj_init_std": 0.3}
XLNET = SIZES | {"initializer_range": 0.3, "summary_last_dropout": 0.0}
TEXTS = ["the miller sold flour, in 1901. her daughter saw coal in 1900. a visitor wanted a café", "a café"]
STEPS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
STEPS |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True, "adam_epsilon": 1e-4}
TEXT, TABLE = {"train_file": "../text.txt"}, {"train_file": "../table.csv", "task": "classification"}
CUT = {"preset": "transfo-xl-tiny", "vocab_size": 14, "tgt_len": 6, "config_overrides": TRANSFO_XL}
RUNS = {
    "train": ("train", TEXT | CUT | {"average_last": 0.75}),
    "pretrain": ("pretrain", TEXT | {"model": "XLNetLMHeadModel", "seq_len": 16, "num_predict": 4}),
    "finetune": ("finetune", TABLE | {"model": "XLNetLMHeadModel"}),
    "lora": ("finetune", TABLE | {"model": "XLNetLMHeadModel", "lora": True, "lora_rank": 2}),
    "long": ("finetune", TABLE | {"model": "XLNetLMHeadModel", "long_documents": True, "max_length": 12}),
}
MODELS = {
    "TransfoXLLMHeadModel": (xl.TransfoXLLMHeadModel, {}),
    "XLNetLMHeadModel": (xl.XLNetLMHeadModel, {}),
    "XLNetForSequenceClassification": (xl.XLNetForSequenceClassification, {}),
    "TransfoXL-long-documents": (xl.TransfoXLForSequenceClassification, {"segment_len": 6}),
    "XLNet-long-documents": (xl.XLNetForSequenceClassification, {"segment_len": 12}),
    "XLNet-long-regression": (xl.XLNetForSequenceClassification, {"segment_len": 12, "num_labels": 1}),
}
arrays = {}

for name, (cls, options) in MODELS.items():
    is_xlnet = name.startswith("XLNet")
    tokenizer = AutoTokenizer.from_pretrained("../XLNetLMHeadModel" if is_xlnet else "../TransfoXLLMHeadModel")
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = cls(cls.config_class(**(XLNET if is_xlnet else TRANSFO_XL), **sizes, **options)).eval()
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
    inputs = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")
    with torch.no_grad():
        first = model(**inputs)
        arrays[f"{name}/output"] = first.logits
        if model.can_generate():
            first.mems.save(f"{name}/mems.safetensors")
            torch.save(first.mems, f"{name}/mems.pt")
            arrays[f"{name}/with_mems"] = model(**inputs, mems=first.mems).logits
        if options:
            continue
        torch.save(model.state_dict(), f"{name}/state_dict.pt")
        quantized = xl.quantize(model)
        quantized.save_pretrained(f"{name}-int8")
        arrays[f"{name}/int8"] = quantized(**inputs).logits
        if not model.can_generate():
            adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2)).eval()
            for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
                parameter.normal_(std=0.3)
            arrays[f"{name}/with_adapter"] = adapted(**inputs).logits
            adapted.save_pretrained(f"{name}-lora")

for folder, (job, options) in RUNS.items():
    getattr(xl, job)(output_dir=folder, **options, **STEPS, save_total_limit=9)
    arrays.update({f"{folder}/{key}": value for key, value in load_file(f"{folder}/model.safetensors").items()})
    for path in Path(folder).iterdir():  # What is left is a run that was killed in its third step.
        if path.name != "checkpoint-2":
            shutil.rmtree(path) if path.is_dir() else path.unlink()

cut = AutoTokenizer.from_pretrained("train/checkpoint-2")
cut.save_pretrained("cut-tokenizer")

for path in Path().glob("*/**/*.py"):
    path.write_text("# The code that was saved here is left out.\n")
save_file({name: array.contiguous() for name, array in arrays.items()}, "expected.safetensors")
expected = {"texts": TEXTS, "cut_ids": cut(TEXTS)["input_ids"]}
expected |= {"models": {name: cls.__name__ for name, (cls, _) in MODELS.items()}}
expected |= {"jobs": {folder: job for folder, (job, _) in RUNS.items()}}
Path("expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")
