"""What permutation pretraining gives XLNet: SST-2 accuracy over training from scratch, and blanks filled jointly."""

import gzip
import statistics
from pathlib import Path
from typing import Any

import torch
from experiment import DEVICE, finish, parser
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl

SEEDS, WINDOW = (0, 1, 2), 32
SMALL = {"preset": "xlnet-tiny", "vocab_size": 4000, "steps": 2500, "examples": 10_000, "rate": 5e-4}
FULL = {"preset": "xlnet-base", "vocab_size": 32_000, "steps": 500_000, "examples": None, "rate": 2e-5}


def lines_of(path: Path) -> list[str]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [line.strip().replace("<unk>", "") for line in file]


@torch.no_grad()
def blank_losses(model: Any, tokenizer: Any, lines: list[str]) -> dict[str, float]:
    """The loss of two adjacent whole words in the middle of a window, with the second seeing the first or not."""
    ids = torch.tensor([i for row in tokenizer(lines, add_special_tokens=False)["input_ids"] for i in row])
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    starts = torch.tensor([piece.startswith("▁") for piece in pieces])
    is_word = starts & torch.tensor([piece[1:].isalpha() for piece in pieces])
    windows, first = ids.unfold(0, WINDOW, WINDOW // 2), WINDOW // 2
    windows = windows[is_word[windows[:, first : first + 2]].all(dim=1) & starts[windows[:, first + 2]]][:4000].to(
        DEVICE
    )
    results = {"pairs": len(windows)}
    for name in ("independently", "jointly"):
        hidden = torch.zeros(1, WINDOW, WINDOW, device=DEVICE)
        hidden[:, :, first : first + 2] = 1
        hidden[:, first + 1, first] = float(name == "independently")
        mapping = torch.eye(WINDOW, device=DEVICE)[None, first : first + 2]
        losses = [
            model(rows, perm_mask=hidden, target_mapping=mapping, labels=rows[:, first : first + 2]).losses
            for rows in windows.split(256)
        ]
        results[name] = float(torch.cat(losses).sum(dim=1).mean())
    return results


def prepare(train_file: Path, sst2_dir: Path, vocab_size: int, folder: Path) -> Any:
    """Write `corpus.txt`, with the reviews' text but not their labels, and a tokenizer for it."""
    corpus = lines_of(train_file) + [line.split("\t")[0] for line in lines_of(sst2_dir / "train.tsv")[1:]]
    tokenizer = xl.XLNetTokenizer.from_text(dict.fromkeys(corpus), vocab_size, lower_case=True)
    tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "corpus.txt").write_text("\n".join(corpus), encoding="utf-8")
    return tokenizer


def main() -> None:
    options = parser(__doc__)
    for name in ("--train-file", "--validation-file", "--sst2-dir"):
        options.add_argument(name, type=Path, required=True)
    options.add_argument("--model", type=Path, help="a pretrained model of the same size, in place of a new one")
    arguments = options.parse_args()
    size, folder = FULL if arguments.full else SMALL, arguments.runs / "xlnet"
    pretrained = arguments.model or folder / "pretrained"
    quiet = {"save_strategy": "no", "overwrite_output_dir": True, "tokenizer": arguments.model or folder / "tokenizer"}
    if not arguments.model:
        prepare(arguments.train_file, arguments.sst2_dir, size["vocab_size"], folder)
        corpus = folder / "corpus.txt"
        xl.pretrain(preset=size["preset"], train_file=corpus, output_dir=pretrained, max_steps=size["steps"], **quiet)

    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    model = AutoModelForCausalLM.from_pretrained(pretrained).to(DEVICE)
    results = {"size": size, "parameters": model.num_parameters()}
    results["nats_per_pair"] = blank_losses(model, tokenizer, lines_of(arguments.validation_file))
    recipe = {
        "task": "sst2",
        "data_dir": arguments.sst2_dir,
        "max_train_samples": size["examples"],
        "eval_strategy": "no",
    }
    recipe |= {
        "learning_rate": size["rate"],
        "num_train_epochs": 2,
        "weight_decay": 0.01,
        "output_dir": folder / "sst2",
    }
    for name, start in (("scratch", {"preset": size["preset"]}), ("pretrained", {"model": pretrained})):
        scores = [xl.finetune(**start, **recipe, **quiet, seed=seed)["accuracy"] for seed in SEEDS]
        results[name] = {"accuracies": scores, "mean": statistics.mean(scores), "deviation": statistics.stdev(scores)}
    finish(arguments.runs, "permutation-pretraining", results)


if __name__ == "__main__":
    main()
