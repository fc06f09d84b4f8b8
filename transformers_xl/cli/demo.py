"""A tour of both models, offline, on text that ships with Python."""

import ast
import json
import logging
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..language.evaluation import evaluate_file
from ..language.jobs import train
from ..tasks.finetuning import finetune
from ..training.progress import without_library_bars

PACKAGES = ("asyncio", "email", "logging", "unittest")
"""The classifier tells which of these a docstring is from."""
HELD_OUT_EVERY = 8
PROMPT = "The return value"
LANGUAGE_MODEL_STEPS, CLASSIFIER_EPOCHS = 400, 4


def demo(output_dir: str | Path | None = None) -> dict[str, Any]:
    """Train, reload and use both models.

    Args:
        output_dir: Keep the texts and models here. Without it they are deleted.
    """
    with nullcontext(str(output_dir)) if output_dir else TemporaryDirectory() as name, _without_chatter():
        folder = Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        return _language_model(folder) | _classifier(folder)


@contextmanager
def _without_chatter() -> Iterator[None]:
    with ExitStack() as restoring:
        restoring.enter_context(without_library_bars())
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            restoring.callback(datasets.enable_progress_bars)
        logger = logging.getLogger("transformers_xl.tasks")  # It would count the docstrings that are cut short.
        restoring.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def _prose(texts: Iterable[str]) -> list[str]:
    """The paragraphs that are sentences, not code or tables, without their markup and asides.

    Each comes once: the texts quote each other, and one both trained on and held out would flatter the model.
    """
    paragraphs = (" ".join(part.split()) for text in texts for part in text.split("\n\n"))
    plain = (re.sub(r'[*"`“”]|\(\)| \([^()]*\)', "", paragraph).replace("’", "'") for paragraph in paragraphs)
    return list(dict.fromkeys(text for text in plain if re.fullmatch(r"[A-Z][\w ,.;:'/-]+\.", text)))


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
    library = Path(sysconfig.get_path("stdlib"))
    paragraphs = _prose([*topics.values(), *_docstrings(library.glob("[a-z]*.py"))])
    passages = ["\n".join(paragraphs[first : first + 25]) + "\n" for first in range(0, len(paragraphs), 25)]
    training, held_out, model = folder / "manual.train.txt", folder / "manual.valid.txt", folder / "transfo-xl"
    is_repeated = training.exists()  # Only then is a model in this folder the demo's own.
    training.write_text("".join(text for index, text in enumerate(passages) if index % 16), encoding="utf-8")
    held_out.write_text("".join(passages[::16]), encoding="utf-8")
    train(
        preset="transfo-xl-tiny",
        train_file=training,
        output_dir=model,
        vocab_size=4000,
        max_steps=LANGUAGE_MODEL_STEPS,
        save_strategy="no",
        overwrite_output_dir=is_repeated,
    )

    print("2. Scoring held-out text, then sampling through the Auto classes", file=sys.stderr)
    with_memory, without = (evaluate_file(model, held_out, mem_len=length, batch_size=16) for length in (None, 0))
    tokenizer, reloaded = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    return {
        "loss_with_memory": with_memory["loss"],
        "loss_without_memory": without["loss"],
        "sample": _likely_sentence(reloaded, tokenizer),
    }


def _likely_sentence(model: Any, tokenizer: Any) -> str:
    """Beam search to the first full stop. Free draws from so small a model lose the grammar."""
    ids = model.generate(
        **tokenizer(PROMPT, return_tensors="pt", add_special_tokens=False),
        num_beams=16,
        min_new_tokens=8,
        max_new_tokens=30,
        no_repeat_ngram_size=2,
        repetition_penalty=1.5,
        eos_token_id=tokenizer.convert_tokens_to_ids("."),
        pad_token_id=tokenizer.eos_token_id,
        suppress_tokens=tokenizer.all_special_ids,
    )
    return str(tokenizer.decode(ids[0], skip_special_tokens=True))


def _classifier(folder: Path) -> dict[str, Any]:
    print(f"3. Training XLNet to tell the docstrings of {', '.join(PACKAGES)} apart", file=sys.stderr)
    library = Path(sysconfig.get_path("stdlib"))
    labels = {text: package for package in PACKAGES for text in _docstrings((library / package).rglob("*.py"))}
    rows = [json.dumps({"text": text, "label": label}) + "\n" for text, label in labels.items()]
    training, held_out = folder / "docstrings.train.jsonl", folder / "docstrings.valid.jsonl"
    is_repeated = training.exists()
    training.write_text("".join(row for index, row in enumerate(rows) if index % HELD_OUT_EVERY), encoding="utf-8")
    held_out.write_text("".join(rows[::HELD_OUT_EVERY]), encoding="utf-8")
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
        overwrite_output_dir=is_repeated,
    )
    counts = Counter(list(labels.values())[::HELD_OUT_EVERY])
    return {"accuracy": result["accuracy"], "majority_baseline": max(counts.values()) / counts.total()}
