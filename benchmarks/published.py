"""A published score beside ours, from the released weights.

Transformer-XL is evaluated with the authors' test settings. XLNet is fine-tuned, and scored on the development set.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import markdown

import transformers_xl as xl
from transformers_xl.options.presets import preset_named

CORPORA = {
    "enwik8": ("bits_per_token", 0.99),
    "text8": ("bits_per_token", 1.08),
    "wt103": ("perplexity", 18.3),
    "lm1b": ("perplexity", 21.8),
}
STREAMS = 16
"""As in the authors' `tf/sota` scripts."""
GLUE = {
    "mnli": ("accuracy", 86.8, 89.8),
    "qnli": ("accuracy", 91.7, 93.9),
    "qqp": ("accuracy", 91.4, 91.8),
    "rte": ("accuracy", 74.0, 83.8),
    "sst2": ("accuracy", 94.7, 95.6),
    "mrpc": ("accuracy", 88.2, 89.2),
    "cola": ("matthews_correlation", 60.2, 63.6),
    "stsb": ("pearson", 89.5, 91.8),
}
"""The measure, and the authors' figures for XLNet-Base and XLNet-Large, in percent."""
SQUAD = {"squad": ("exact", "none", 88.95), "squad_v2": ("best_exact", 80.18, 86.12)}
"""The same. For version 2.0, the authors' script reports the score at the best no-answer threshold."""


def corpus_table(arguments: argparse.Namespace) -> str:
    settings = preset_named(arguments.name).config["evaluation"]
    with TemporaryDirectory() as folder:
        xl.convert(arguments.checkpoint, Path(folder, "model"))
        ours = xl.evaluate_file(Path(folder, "model"), arguments.test_file, batch_size=arguments.batch_size, **settings)
    measure, paper = CORPORA[arguments.name]
    row = [arguments.name, measure, f"{ours[measure]:.4f}", paper, ours["tokens"], *map(ours.get, settings)]
    return markdown(["corpus", "measure", "ours", "paper", "tokens", *settings], [row])


def task_table(arguments: argparse.Namespace) -> str:
    rows: list[list[object]] = []
    for task in GLUE if arguments.name == "glue" else [arguments.name]:
        ours = xl.finetune(
            task=task,
            model=arguments.model,
            data_dir=arguments.data_dir,
            output_dir=arguments.runs / f"published-{task}",
            overwrite_output_dir=True,
            max_steps=arguments.max_steps,
            bf16=arguments.bf16,
            seed=arguments.seed,
            # The last weights are scored. To pick a checkpoint by the development set would raise its score.
            eval_strategy="no",
            save_strategy="no",
        )
        measure, *paper = (GLUE | SQUAD)[task]
        percent = ours[measure] * (100 if task in GLUE else 1)
        rows.append([task, measure, f"{percent:.2f}", *paper, ours["examples"]])
    return markdown(["task", "measure", "ours", "paper, Base", "paper, Large", "examples"], rows)


def main(words: list[str] | None = None) -> None:
    options = argparse.ArgumentParser(description=__doc__)
    benchmarks = options.add_subparsers(dest="name", required=True)
    for name in CORPORA:
        own = benchmarks.add_parser(name)
        own.add_argument("checkpoint", help="the authors' folder, such as pretrained_xl/tf_wt103")
        own.add_argument("test_file", type=Path, help="test.txt, as the authors' getdata.sh leaves it")
        own.add_argument("--batch-size", type=int, default=STREAMS, help="fewer streams need less memory")
    for name in ("glue", *GLUE, *SQUAD):
        own = benchmarks.add_parser(name)
        own.add_argument("model", help="a pretrained XLNet, such as xlnet/xlnet-base-cased")
        own.add_argument("--data-dir", type=Path, help="the benchmark's own files, in place of the Hub's")
        own.add_argument("--runs", type=Path, default=Path("runs"), help="where the fine-tuned models go")
        own.add_argument("--max-steps", type=int, default=-1, help="a short trial, in place of the task's recipe")
        own.add_argument("--bf16", action="store_true", help="train in bfloat16")
        own.add_argument("--seed", type=int, default=42)
    arguments = options.parse_args(words)
    if arguments.name not in CORPORA:
        print(task_table(arguments))
    elif arguments.test_file.is_file():
        print(corpus_table(arguments))
    else:
        options.error(f"there is no file {arguments.test_file}")


if __name__ == "__main__":
    main()
