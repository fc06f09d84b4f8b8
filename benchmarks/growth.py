"""Runs each job at its usual size and at ten times that, and prints the growth table of docs/performance.md.

The models have one layer of width 64 and XLNet's vocabulary size, so the figures are those of the job and not of the
matmuls. Each measurement is made in a fresh process, after a warm-up at a tenth of the usual size.
"""

import argparse
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import transformers
from measuring import PeakMemory, hardware, markdown

import transformers_xl as xl
from transformers_xl.inference.jobs import fill_text, generate_text, score_texts

Call = Callable[[], object]
WORDS = "the miller sold flour near bridge town daughter wanted coal book old wheel visitor saw carried".split()  # noqa: SIM905
SIZES = {"n_layer": 1, "d_model": 64, "n_head": 2, "d_inner": 128}
TRAINING = {"output_dir": "run", "overwrite_output_dir": True, "max_steps": 2, "save_strategy": "no"}
XLNET_HEADS = {
    "xlnet": (xl.XLNetLMHeadModel, {"mem_len": 384}),
    "classifier": (xl.XLNetForSequenceClassification, {}),
    "long": (xl.XLNetForSequenceClassification, {"segment_len": 256, "mem_len": 256}),
    "reader": (xl.XLNetForQuestionAnswering, {}),
    "tagger": (xl.XLNetForTokenClassification, {"id2label": {0: "B-X", 1: "I-X", 2: "O"}}),
}


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def table(rows: Iterable[dict[str, Any]]) -> str:
    with Path("rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return "rows.jsonl"


def corpus(count: int) -> str:
    Path("corpus.txt").write_text("".join(words(20) + "\n" for _ in range(count // 20)))
    return "corpus.txt"


def predicting(model: str, rows: Iterable[dict[str, Any]], **options: Any) -> Call:
    return partial(xl.predict, model, table(rows), output_file="predicted.jsonl", overwrite=True, **options)


def tuning(task: str, rows: Iterable[dict[str, Any]]) -> Call:
    return partial(xl.finetune, task=task, model="xlnet", train_file=table(rows), **TRAINING)


def training(job: Callable[..., object], model: str, file: str) -> Call:
    return partial(job, model=model, train_file=file, per_device_train_batch_size=2, **TRAINING)


JOBS: dict[str, tuple[int, Callable[[int], Call]]] = {
    "`score`: texts of 500 words": (16, lambda n: partial(score_texts, "xlnet", text=[words(500) for _ in range(n)])),
    "`score`: words in one text, beside 15 short ones": (
        2000,
        lambda n: partial(score_texts, "xlnet", text=[words(n), *[words(10)] * 15]),
    ),
    "`generate`: words in the prompt": (2000, lambda n: partial(generate_text, "transfo-xl", words(n))),
    "`generate`: new tokens": (200, lambda n: partial(generate_text, "transfo-xl", words(9), max_new_tokens=n)),
    "`fill`: words, with 3 blanks": (300, lambda n: partial(fill_text, "xlnet", words(n) + " _ _ _")),
    "`evaluate`: words": (20_000, lambda n: partial(xl.evaluate_file, "transfo-xl", corpus(n))),
    "`train`: words, for two steps": (100_000, lambda n: training(xl.train, "transfo-xl", corpus(n))),
    "`pretrain`: words in one row, for two steps": (
        100_000,
        lambda n: training(xl.pretrain, "xlnet", table([{"text": words(n)}])),
    ),
    "`finetune`: rows, for two steps": (
        2000,
        lambda n: tuning("classification", ({"text": words(30), "label": row % 2} for row in range(n))),
    ),
    "`finetune`: labels, on 4,000 rows": (
        1000,
        lambda n: tuning(
            "multi-label",
            ({"text": words(9), "labels": [f"c{(3 * row + k) % n}" for k in range(3)]} for row in range(4000)),
        ),
    ),
    "`predict`: rows": (2000, lambda n: predicting("classifier", ({"text": words(30)} for _ in range(n)))),
    "`predict`: words in each of 500 rows, with 128 tokens kept": (
        300,
        lambda n: predicting("classifier", ({"text": words(n)} for _ in range(500)), max_length=128),
    ),
    "`predict`: words in a long document": (5000, lambda n: predicting("long", [{"text": words(n)}])),
    "`predict`: words in each of 80 passages": (
        300,
        lambda n: predicting("reader", ({"question": words(6), "context": words(n)} for _ in range(80)), task="squad"),
    ),
    "`predict`: dots in a text to tag": (2000, lambda n: predicting("tagger", [{"text": "." * n}])),
    "`compare`: rows": (
        200,
        lambda n: partial(xl.compare, "classifier", table({"text": words(30)} for _ in range(n))),
    ),
    "XLNet's tokenizer: repeats of `2000, `": (
        10_000,
        lambda n: partial(xl.XLNetTokenizer.from_pretrained("xlnet"), "2000, " * n),
    ),
}


def save_models(vocabulary: str) -> None:
    tokenizer = xl.XLNetTokenizer.from_pretrained(vocabulary)
    for name, (cls, options) in XLNET_HEADS.items():
        cls(xl.XLNetConfig(**SIZES, **options)).save_pretrained(name)
        tokenizer.save_pretrained(name)
    of_words = xl.TransfoXLTokenizer.from_text(WORDS)
    lengths = {"tgt_len": 128, "mem_len": 256, "d_embed": 64, "d_head": 32}
    xl.TransfoXLLMHeadModel(xl.TransfoXLConfig(vocab_size=len(of_words), **SIZES, **lengths)).save_pretrained(
        "transfo-xl"
    )
    of_words.save_pretrained("transfo-xl")


def measure(name: str, factor: int) -> tuple[float, float]:
    """Seconds, and the MiB that the process has grown by since before the warm-up."""
    transformers.logging.set_verbosity_error()
    datasets.config.HF_DATASETS_CACHE = Path(f"cache-{os.getpid()}").resolve()
    size, prepare = JOBS[name]
    memory = PeakMemory()
    prepare(size // 10)()
    call, started = prepare(size * factor), time.perf_counter()
    call()
    return time.perf_counter() - started, memory.extra


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the jobs' names")
    parser.add_argument("--tokenizer", default="xlnet/xlnet-base-cased")
    arguments, rows = parser.parse_args(), []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers_xl.tasks.finetuning", "transformers_xl.language.jobs"])
    vocabulary = str(path.resolve()) if (path := Path(arguments.tokenizer)).exists() else arguments.tokenizer
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        os.chdir(folder)
        save_models(vocabulary)
        for name in (name for name in JOBS if arguments.only in name):
            (usual_time, usual_ram), (time_, ram) = (fresh.submit(measure, name, factor).result() for factor in (1, 10))
            seconds, megabytes = f"{usual_time:.2f} → {time_:.2f}", f"{usual_ram:.0f} → {ram:.0f}"
            rows.append([name, f"{JOBS[name][0]:,}", seconds, f"{time_ / usual_time:.1f}x", megabytes])
    print(hardware() + "\n\n" + markdown(["Job, and what grows", "Usual", "Seconds", "Time", "MiB"], rows))


if __name__ == "__main__":
    main()
