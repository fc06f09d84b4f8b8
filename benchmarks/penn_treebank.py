"""Penn Treebank: a preset through `train`, and a stock GPT-2 of equal size with the same optimizer for equal time.

Any flag of `transformers-xl train` changes the recipe. Compare recipes by validation perplexity alone.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from measuring import hardware
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, get_scheduler

import transformers_xl as xl
from transformers_xl.cli.options import Parser
from transformers_xl.language.optimizers import Muon
from transformers_xl.language.sources import Source
from transformers_xl.loading.models import load_tokenizer, preset_config
from transformers_xl.options.presets import preset_named

SPLITS = {"train": "train", "validation": "valid", "test": "test"}
STREAMS = 10
TRIAL_STEPS = 100
FIRST_TOKENS = 10
TICKS = 1000
"""GPT-2's schedule follows the clock, in this many steps."""


def epochs_within(seconds: float, job: dict[str, Any]) -> int:
    """From the speed of a short trial, once it has warmed up."""
    trial = job | {"max_steps": TRIAL_STEPS, "logging_steps": TRIAL_STEPS // 2, "save_strategy": "steps"}
    xl.train(**trial | {"save_only_model": True})
    state = json.loads(Path(job["output_dir"], f"checkpoint-{TRIAL_STEPS}", "trainer_state.json").read_text())
    speed = [log["tokens_per_second"] for log in state["log_history"] if "tokens_per_second" in log][-1]
    tokens = sum(len(line.split()) + 1 for line in Source.at(job["train_file"], "text").lines())
    return max(1, round(seconds * speed / tokens))


def transformer_xl(files: dict[str, Path], job: dict[str, Any], minutes: float | None) -> dict[str, Any]:
    job = {"save_strategy": "no", "logging_steps": 500, "disable_tqdm": True, **job, "train_file": files["train"]}
    if minutes:
        job["num_train_epochs"] = epochs_within(60 * minutes, job)
    run = xl.train(**job, validation_file=files["validation"])
    results = {name: run[name] for name in ("parameters", "steps", "train_seconds", "train_loss")}
    for split in ("validation", "test"):
        results[split] = xl.evaluate_file(job["output_dir"], files[split], batch_size=STREAMS)["perplexity"]
    first_tokens = loss_after_empty_memory(job["output_dir"], files["validation"])
    return results | {"epochs": job.get("num_train_epochs"), "first_tokens_loss": first_tokens}


@torch.no_grad()
def loss_after_empty_memory(folder: str | Path, file: Path) -> float:
    """The mean loss of the first tokens that a model predicts, from starts that are spread over the whole text."""
    model, corpus = AutoModelForCausalLM.from_pretrained(folder), xl.Corpus.from_file(file, load_tokenizer(folder))
    starts = torch.tensor(corpus[:]).unfold(0, FIRST_TOKENS + 1, FIRST_TOKENS + 1)
    losses = [model(ids, labels=ids, output_logits=False).loss * len(ids) for ids in starts.split(256)]
    return float(sum(losses)) / len(starts)


def gpt2_like(config: Any) -> Any:
    """With the same attention length, and a feed-forward network widened to the same number of weights."""
    outer = config.dropout if config.outer_dropout is None else config.outer_dropout
    fields = {"n_embd": config.d_model, "n_layer": config.n_layer, "n_head": config.n_head}
    fields |= {"vocab_size": config.vocab_size, "n_positions": config.tgt_len + config.mem_len}
    fields |= {"resid_pdrop": config.dropout, "embd_pdrop": outer, "attn_pdrop": config.dropatt}
    fields |= {"bos_token_id": None, "eos_token_id": None, "use_cache": False, "activation_function": "gelu"}
    with torch.device("meta"):
        ours = AutoModelForCausalLM.from_config(config).num_parameters()
        lacking = ours - GPT2LMHeadModel(GPT2Config(**fields, n_inner=config.d_inner)).num_parameters()
    wider = config.d_inner + lacking // (config.n_layer * (2 * config.d_model + 1))
    return GPT2LMHeadModel(GPT2Config(**fields, n_inner=8 * round(wider / 8)))


@torch.no_grad()
def windowed_perplexity(model: Any, ids: torch.Tensor) -> float:
    """On the tokens that `evaluate` scores. The window moves by a quarter, so that each has most of it as context."""
    rows, length = ids[: len(ids) // STREAMS * STREAMS].view(STREAMS, -1), model.config.n_positions
    total = 0.0
    for first in range(0, rows.shape[1] - 1, length // 4):
        stop = min(first + length // 4, rows.shape[1] - 1)
        logits = model.eval()(rows[:, max(0, stop - length) : stop], logits_to_keep=stop - first).logits
        total += F.cross_entropy(logits.mT, rows[:, first + 1 : stop + 1], reduction="sum").item()
    return math.exp(total / rows[:, 1:].numel())


def gpt2(files: dict[str, Path], job: dict[str, Any], seconds: float) -> dict[str, Any]:
    """On windows from random places, with as many tokens in a step as Transformer-XL has."""
    preset, tokenizer = (
        preset_named(job["preset"]),
        xl.TransfoXLTokenizer.from_text(Source.at(files["train"], "").lines()),
    )
    recipe = {"use_cpu": not torch.cuda.is_available()} | preset.training | preset.data | job
    args = TrainingArguments(**{name: recipe[name] for name in recipe.keys() & TrainingArguments.__dataclass_fields__})
    lengths = {name: job[name] for name in ("tgt_len", "mem_len") if name in job}
    config = preset_config(preset, tokenizer, lengths | job.get("config_overrides", {}))
    ids = {split: torch.tensor(xl.Corpus.from_file(files[split], tokenizer)[:], device=args.device) for split in files}
    torch.manual_seed(args.seed)
    model, average = gpt2_like(config).to(args.device), None
    if recipe.get("muon_learning_rate"):
        optimizer = Muon(model, args, recipe["muon_learning_rate"])
    else:
        optimizer = Trainer(model, args).create_optimizer()
    warmup = args.get_warmup_steps(TICKS)
    schedule = get_scheduler(args.lr_scheduler_type, optimizer, warmup, TICKS, args.lr_scheduler_kwargs)
    windows = ids["train"].unfold(0, model.config.n_positions + 1, 1)
    rows = args.per_device_train_batch_size * config.tgt_len // model.config.n_positions
    started, steps = time.perf_counter(), 0
    while (progress := (time.perf_counter() - started) / seconds) < 1:
        batch = windows[torch.randint(len(windows), (rows,))]
        with torch.autocast(args.device.type, torch.bfloat16, args.bf16):
            F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        while schedule.last_epoch < progress * TICKS:
            schedule.step()
        if progress > 1 - recipe.get("average_last", 0):
            average = average or AveragedModel(model)
            average.update_parameters(model)
        steps += 1
    results = {"parameters": model.num_parameters(), "steps": steps, "train_seconds": seconds}
    final = average.module if average else model
    return results | {split: windowed_perplexity(final, ids[split]) for split in ("validation", "test")}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    options.add_argument("folder", type=Path, help="with ptb.train.txt, ptb.valid.txt and ptb.test.txt")
    options.add_argument("--minutes", type=float, help="train for as many epochs as fit in about this time")
    options.add_argument("--gpt2", choices=("also", "only"), help="train GPT-2; alone, it needs --minutes")
    options.add_argument("--preset", default="transfo-xl-ptb-small")
    options.add_argument("--output-dir", default="runs/ptb")
    arguments, words = options.parse_known_args()
    if arguments.gpt2 == "only" and not arguments.minutes:
        options.error("--gpt2 only needs --minutes")
    files = {split: next(arguments.folder.glob(f"*{name}.txt*"), None) for split, name in SPLITS.items()}
    if None in files.values():
        options.error(f"{arguments.folder} lacks one of the three files")
    job = Parser([xl.train], ()).parse(["--preset", arguments.preset, "--output-dir", arguments.output_dir, *words])
    results: dict[str, Any] = {"hardware": hardware(), "preset": arguments.preset, "flags": " ".join(words)}
    if arguments.gpt2 != "only":
        results["transformer_xl"] = transformer_xl(files, job | {"overwrite_output_dir": True}, arguments.minutes)
    if arguments.gpt2:
        seconds = 60 * arguments.minutes if arguments.gpt2 == "only" else results["transformer_xl"]["train_seconds"]
        results["gpt2"] = gpt2(files, job, seconds)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
