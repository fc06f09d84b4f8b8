"""Writes the files in this folder, and what the release that wrote them computed. See README.md."""

import json
import os
import pickle
import shutil
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file

import transformers_xl as xl

os.chdir(Path(__file__).parent)
torch.manual_seed(0)
SIZES = {"d_model": 8, "n_layer": 1, "n_head": 2, "d_head": 4, "d_inner": 8, "dropout": 0.0}
TRANSFO_XL = SIZES | {
    "d_embed": 8,
    "cutoffs": [5, 12],
    "div_val": 2,
    "mem_len": 6,
    "init_std": 0.3,
    "proj_init_std": 0.3,
}
XLNET = SIZES | {"mem_len": 6, "initializer_range": 0.3, "summary_last_dropout": 0.0}
TEXTS = ["the miller sold flour, in 1901.", "a café"]
STEPS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-9}
STEPS |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
JOBS = {
    "train": {"preset": "transfo-xl-tiny", "train_file": "text.txt", "tgt_len": 6, "config_overrides": TRANSFO_XL},
    "pretrain": {"model": "XLNetLMHeadModel", "train_file": "text.txt", "seq_len": 16, "num_predict": 4},
    "finetune": {"model": "XLNetLMHeadModel", "task": "classification", "train_file": "table.csv"},
}
MODELS = {
    xl.TransfoXLLMHeadModel: "logits",
    xl.TransfoXLForSequenceClassification: "logits",
    xl.XLNetLMHeadModel: "logits",
    xl.XLNetForSequenceClassification: "logits",
    xl.XLNetForQuestionAnswering: "start_top_log_probs",
}

lines = [
    f"{who} {did} {what} in {1900 + len(who + what) % 3} ."
    for what in ("flour", "coal", "a café")
    for did in ("sold", "saw", "wanted")
    for who in ("the miller", "a visitor", "her daughter")
]
Path("text.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
rows = [f"{line},{('goods', 'house')['café' in line]}\n" for line in lines[::2]]
Path("table.csv").write_text("text,label\n" + "".join(rows), encoding="utf-8")

pieces = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>", "▁the", "▁sold", "er", "▁19"]
pieces += sorted(set("".join(lines).replace(" ", "▁") + ","))
tokenizers = {
    "TransfoXL": xl.TransfoXLTokenizer.from_text(lines),
    "XLNet": xl.XLNetTokenizer([(piece, -index / 8) for index, piece in enumerate(pieces)]),
}
expected, arrays = {"texts": TEXTS, "input_ids": {}, "fields": {}, "jobs": {}}, {}

for cls, field in MODELS.items():
    name = cls.__name__
    tokenizer = tokenizers["XLNet" if name.startswith("XLNet") else "TransfoXL"]
    sizes = XLNET if name.startswith("XLNet") else TRANSFO_XL
    model = cls(cls.config_class(**sizes, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)).eval()
    model.save_pretrained(name)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    arrays |= {f"{name}/{key}": value.clone() for key, value in inputs.items()}
    with torch.no_grad():
        first = model(**inputs)
        arrays[f"{name}/output"], expected["fields"][name] = first[field], field
        if name.endswith("LMHeadModel"):
            tokenizer.save_pretrained(name)
            expected["input_ids"][name] = tokenizer(TEXTS)["input_ids"]
            torch.save(first.mems, f"{name}/mems.pt")
            Path(name, "mems.pkl").write_bytes(pickle.dumps(first.mems))
            arrays[f"{name}/with_mems"] = model(**inputs, mems=first.mems).logits
    if name.endswith("Classification"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2)).eval()
        with torch.no_grad():
            for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
                parameter.normal_(std=0.3)
            arrays[f"{name}/with_adapter"] = adapted(**inputs).logits
        adapted.save_pretrained(f"{name}-lora")

for unit in ("char", "byte"):
    tokenizer = xl.TransfoXLTokenizer.from_text(lines, unit)
    tokenizer.save_pretrained(f"{unit}-tokenizer")
    expected["input_ids"][f"{unit}-tokenizer"] = tokenizer(TEXTS)["input_ids"]

# The Hub's vocab.pkl holds UTF-8 that was read as Latin-1, and this release saved it like that.
words = [word.encode().decode("latin-1") for word in ("<eos>", "the", "<unk>", "–", "café", "à", "東京", "@-@")]
Path("latin-1-tokenizer").mkdir()
Path("latin-1-tokenizer/vocab.pkl").write_bytes(pickle.dumps({"idx2sym": words, "lower_case": False}))
xl.TransfoXLTokenizer.from_pretrained("latin-1-tokenizer").save_pretrained("latin-1-tokenizer")
Path("latin-1-tokenizer/vocab.pkl").unlink()

for job, options in JOBS.items():
    getattr(xl, job)(output_dir=job, **options, **STEPS)
    history = json.loads(Path(job, "checkpoint-4/trainer_state.json").read_text())["log_history"]
    expected["jobs"][job] = {"options": options | STEPS, "losses": [step["loss"] for step in history if "loss" in step]}
    for path in Path(job).iterdir():  # What is left is a run that was killed in its third step.
        if path.name != "checkpoint-2":
            shutil.rmtree(path) if path.is_dir() else path.unlink()

for path in [*Path().glob("*/**/*.py"), *Path().glob("*/README.md")]:
    path.unlink()
save_file({name: array.contiguous() for name, array in arrays.items()}, "expected.safetensors")
Path("expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
