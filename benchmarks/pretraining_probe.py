"""Does pretraining put sentiment into XLNet's features? A linear probe on SST-2, at points of one long run.

Any flag of `transformers-xl pretrain` changes the run.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from experiment import DEVICE, finish
from permutation_pretraining import SMALL, lines_of, prepare
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel

import transformers_xl as xl
from transformers_xl.cli.options import Parser

POINTS, EXAMPLES, PENALTY = 8, 20_000, 1e-3


@torch.no_grad()
def features(model: Any, batches: list[Any]) -> torch.Tensor:
    """The mean of each text's last states."""
    means = []
    for batch in batches:
        real = batch.attention_mask[..., None]
        means.append((model(**batch, use_mems=False).last_hidden_state * real).sum(dim=1) / real.sum(dim=1))
    return torch.cat(means)


def probe(model: Any, batches: dict[str, list[Any]], labels: dict[str, torch.Tensor]) -> float:
    """The development accuracy of a logistic regression on the frozen features."""
    train, dev = (features(model.to(DEVICE).eval(), batches[split]) for split in ("train", "dev"))
    train, dev = ((each - train.mean(dim=0)) / train.std(dim=0) for each in (train, dev))
    linear = torch.nn.Linear(train.shape[1], 2, device=DEVICE)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(linear(train), labels["train"]) + PENALTY * linear.weight.square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return (linear(dev).argmax(dim=1) == labels["dev"]).float().mean().item()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    options.add_argument("--runs", type=Path, default=Path("runs"), help="where the model and the results go")
    for name in ("--train-file", "--sst2-dir"):
        options.add_argument(name, type=Path, required=True)
    arguments, words = options.parse_known_args()
    folder = arguments.runs / "probe"
    tokenizer = prepare(arguments.train_file, arguments.sst2_dir, SMALL["vocab_size"], folder)
    job = {"preset": SMALL["preset"], "max_steps": 6000, "per_device_train_batch_size": 128, "logging_steps": 500}
    job |= Parser([xl.pretrain], ()).parse(["--output-dir", str(folder / "model"), *words])
    interval = job["max_steps"] // POINTS
    job |= {"save_steps": interval, "save_total_limit": POINTS + 1, "save_only_model": True, "disable_tqdm": True}
    run = xl.pretrain(
        **job, train_file=folder / "corpus.txt", tokenizer=folder / "tokenizer", overwrite_output_dir=True
    )

    batches, labels = {}, {}
    for split in ("train", "dev"):
        rows = [line.split("\t") for line in lines_of(arguments.sst2_dir / f"{split}.tsv")[1 : 1 + EXAMPLES]]
        texts = [[text for text, _ in rows[first : first + 256]] for first in range(0, len(rows), 256)]
        batches[split] = [tokenizer(each, padding=True, return_tensors="pt").to(DEVICE) for each in texts]
        labels[split] = torch.tensor([int(label) for _, label in rows], device=DEVICE)
    accuracy = {0: probe(AutoModel.from_config(AutoConfig.from_pretrained(folder / "model")), batches, labels)}
    for step in range(interval, job["max_steps"] + 1, interval):
        accuracy[step] = probe(AutoModel.from_pretrained(folder / f"model/checkpoint-{step}"), batches, labels)
    finish(arguments.runs, "pretraining-probe", {"flags": " ".join(words), **run, "accuracy_by_step": accuracy})


if __name__ == "__main__":
    main()
