"""A tour of both models, offline, on text that ships with Python."""

import ast
import json
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from ..language.jobs import evaluate_file, train
from ..tasks.finetuning import finetune

PACKAGES = ("asyncio", "email", "logging", "unittest")
"""The classifier tells which of these a docstring is from."""
HELD_OUT_EVERY = 8
PROMPT = "The return value"
LANGUAGE_MODEL_STEPS, CLASSIFIER_EPOCHS = 400, 4


def demo(output_dir: str | Path | None = None) -> dict[str, Any]:
    """Without `output_dir`, the models are deleted afterwards."""
    with nullcontext(str(output_dir)) if output_dir else TemporaryDirectory() as name:
        folder = Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        return _language_model(folder) | _classifier(folder)


def _docstrings(files: Iterable[Path]) -> Iterator[str]:
    for file in sorted(files):
        if "test" not in file.parent.name.removeprefix("unittest"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)) and (
                    text := ast.get_docstring(node)
                ):
                    yield text


def _language_model(folder: Path) -> dict[str, Any]:
    print("1. Training Transformer-XL on Python's reference manual", file=sys.stderr)
    # The topics quote each other, and a paragraph that is both trained on and held out would flatter the model.
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")))
    paragraphs += dict.fromkeys(
        " ".join(text.split()) for text in _docstrings(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    )
    passages = ["\n".join(paragraphs[first : first + 25]) + "\n" for first in range(0, len(paragraphs), 25)]
    training, held_out, model = folder / "manual.train.txt", folder / "manual.valid.txt", folder / "transfo-xl"
    training.write_text("".join(text for index, text in enumerate(passages) if index % 16), encoding="utf-8")
    held_out.write_text("".join(passages[::16]), encoding="utf-8")
    train(
        preset="transfo-xl-tiny",
        train_file=training,
        output_dir=model,
        vocab_size=4000,
        max_steps=LANGUAGE_MODEL_STEPS,
        save_strategy="no",
        overwrite_output_dir=True,
    )

    print("2. Scoring held-out text, then sampling through the Auto classes", file=sys.stderr)
    with_memory, without = (evaluate_file(model, held_out, mem_len=length, batch_size=16) for length in (None, 0))
    tokenizer, reloaded = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    set_seed(0)
    sample = reloaded.generate(
        **tokenizer(PROMPT, return_tensors="pt"),
        max_new_tokens=40,
        do_sample=True,
        top_k=20,
        suppress_tokens=tokenizer.all_special_ids,
    )
    return {
        "loss_with_memory": with_memory["loss"],
        "loss_without_memory": without["loss"],
        "sample": tokenizer.decode(sample[0]),
    }


def _classifier(folder: Path) -> dict[str, Any]:
    print(f"3. Training XLNet to tell the docstrings of {', '.join(PACKAGES)} apart", file=sys.stderr)
    library = Path(sysconfig.get_path("stdlib"))
    labels = {text: package for package in PACKAGES for text in _docstrings((library / package).rglob("*.py"))}
    rows = [json.dumps({"text": text, "label": label}) + "\n" for text, label in labels.items()]
    training, held_out = folder / "docstrings.train.jsonl", folder / "docstrings.valid.jsonl"
    training.write_text("".join(row for index, row in enumerate(rows) if index % HELD_OUT_EVERY))
    held_out.write_text("".join(rows[::HELD_OUT_EVERY]))
    result = finetune(
        task="classification",
        preset="xlnet-tiny",
        train_file=training,
        validation_file=held_out,
        output_dir=folder / "xlnet",
        max_length=64,
        num_train_epochs=CLASSIFIER_EPOCHS,
        learning_rate=1e-3,
        eval_strategy="no",
        save_strategy="no",
        overwrite_output_dir=True,
    )
    counts = Counter(list(labels.values())[::HELD_OUT_EVERY])
    return {"accuracy": result["accuracy"], "majority_baseline": max(counts.values()) / counts.total()}
