"""What reading whole documents gains: on long film reviews, and with one planted sentence in a very long text."""

import gzip
import json
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from experiment import finish, parser
from measuring import PeakMemory

import transformers_xl as xl
from transformers_xl.loading.models import load_config
from transformers_xl.tasks.catalogue import TASKS
from transformers_xl.tasks.kinds.texts import Text
from transformers_xl.tasks.options import LengthOptions
from transformers_xl.tasks.runner import trained_runner

ORIGINAL, ENCODER = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
)
CUT_LEN, PASSAGE_LEN, TRAINED_SENTENCES = 512, 128, 5
SUBJECTS = ["The tenant", "Our client", "The buyer", "She", "He", "The customer"]
REQUESTS = {
    "cancel": ["wants to cancel the contract at once", "will terminate the agreement", "asks to end the subscription"],
    "refund": ["demands a full refund", "asks to be paid back for the order", "wants the payment returned"],
}


def on_reviews(model: str, way: str, reviews: list[dict[str, Any]], count: int | None) -> dict[str, float]:
    """A sentence classifier, with no further training. One pass gives the logits for both poolings.

    RAM is the peak for the longest review, above the loaded model. That needs a fresh process.
    """
    config, length = load_config(model), CUT_LEN if way == "cut" else PASSAGE_LEN
    if way == "memory" and config.model_type != "xlnet":
        raise ValueError(f"{model} has no memory.")
    if way == "windows":
        config.window_len = length
    options = LengthOptions(max_length=length, long_documents=way != "cut")
    runner = trained_runner(model, config, TASKS["classification"], options)
    examples = [Text(row["text"], target=int(str(row["label"]).lower() in ("1", "pos", "positive"))) for row in reviews]
    runner.predict([Text("A first call maps the weights.")], 1)
    memory = PeakMemory()
    runner.predict([max(examples, key=lambda example: len(example.text))], batch_size=4)
    extra, examples, started = memory.extra, examples[:: len(examples) // (count or len(examples))], time.process_time()
    rows = runner.predict(examples, batch_size=4)[0]
    results = {"cpu_seconds": (time.process_time() - started) / len(rows), "extra_mib": extra, "of": len(rows)}
    for pooling in ("cut",) if way == "cut" else ("mean", "max"):
        logits = [row["for_scoring"] if way == "cut" else row["for_pooling"][pooling] for row in rows]
        results[pooling] = sum(int(own.argmax()) == one.target for own, one in zip(logits, examples, strict=True))
    return results


def documents(sentences: list[str], count: int, length: int, draw: random.Random) -> list[dict[str, str]]:
    """Half of them are clean, and the others hold one request."""
    rows = []
    for label in ["none", "cancel", "none", "refund"] * (count // 4):
        planted = f"{draw.choice(SUBJECTS)} {draw.choice(REQUESTS[label])} ." if label in REQUESTS else ""
        parts = draw.choices(sentences, k=length)
        parts.insert(draw.randrange(length + 1), planted)
        rows.append({"text": " ".join(parts), "label": label, "planted": planted})
    return rows


def points_at_cause(row: dict[str, Any]) -> bool:
    start, found = row["text"].index(row["planted"]), row["evidence"]
    return found["text"] is not None and found["start"] < start + len(row["planted"]) and start < found["end"]


def with_planted_sentence(model: str, corpus: Path, folder: Path, count: int, seed: int) -> dict[str, Any]:
    """Fine-tune on documents of about 130 tokens, and test on others of that length and of 30 times that."""
    lines = gzip.decompress(corpus.read_bytes()).decode().replace("<unk>", "").replace(" @-@ ", "-").splitlines()
    sentences = [f"{own.strip()} ." for line in lines for own in line.split(" . ") if 8 < len(own.split()) < 30]
    seen, unseen, draw = sentences[: len(sentences) // 2], sentences[len(sentences) // 2 :], random.Random(seed)
    recipe = {"max_length": 64, "num_train_epochs": 1, "learning_rate": 3e-4, "per_device_train_batch_size": 4}
    xl.finetune(
        model=model,
        task="classification",
        train_file=documents(seen, 600, TRAINED_SENTENCES, draw),
        long_documents=True,
        output_dir=folder,
        overwrite_output_dir=True,
        gradient_accumulation_steps=1,
        seed=seed,
        **recipe,
    )
    results: dict[str, Any] = {"pooling": json.loads((folder / "config.json").read_bytes())["segment_pooling"]}
    for times in (1, 30):
        rows = xl.predict(folder, documents(unseen, count, times * TRAINED_SENTENCES, draw))["predictions"]
        clean, planted = ([row for row in rows if bool(row["planted"]) == kind] for kind in (False, True))
        found = [row for row in planted if row["label"] == row["input_label"]]
        results[f"{times}x"] = {
            "false_alarms": fmean(row["label"] != "none" for row in clean),
            "found": len(found) / len(planted),
            "evidence_holds_cause": sum(map(points_at_cause, found)) / max(len(found), 1),
            "none_with_evidence": sum(row["evidence"]["text"] is not None for row in rows if row["label"] == "none"),
        }
    return results


def main(words: list[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("part", choices=["reviews", "planted"])
    options.add_argument("--data", type=Path, required=True, help="a folder with movie-reviews and wikitext-103")
    options.add_argument("--model", help=f"by default {ORIGINAL} for the reviews, and else {ENCODER}")
    options.add_argument("--ways", nargs="+", choices=["cut", "windows", "memory"], default=["cut", "windows"])
    options.add_argument("--count", type=int, help="test documents: by default all reviews, or 40")
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = options.parse_args(words)
    if arguments.part == "reviews":
        lines = gzip.decompress((arguments.data / "movie-reviews/test.jsonl.gz").read_bytes()).splitlines()
        reviews, model = list(map(json.loads, lines)), arguments.model or ORIGINAL
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            results = {
                way: fresh.submit(on_reviews, model, way, reviews, arguments.count).result() for way in arguments.ways
            }
    else:
        given = (
            arguments.model or ENCODER,
            arguments.data / "wikitext-103/wiki.train.tokens.gz",
            arguments.runs / "planted",
        )
        results = {str(seed): with_planted_sentence(*given, arguments.count or 40, seed) for seed in arguments.seeds}
    finish(arguments.runs, f"long_{arguments.part}", results)


if __name__ == "__main__":
    main()
