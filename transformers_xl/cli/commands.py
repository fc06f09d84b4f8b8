"""The `transformers-xl` command. Each subcommand calls a Python function and prints what it returns."""

import inspect
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from io import TextIOWrapper
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from ..files.display import one_line, printable
from ..hub.pushing import push, wants_privacy
from ..loading.models import load_config
from ..native import library
from ..options.declaring import flag, refuse_unused
from ..tables.writing import plain
from .options import Parser, UsageError
from .printing import as_tables

MISTAKES = (ValueError, OSError, StrictDataclassError, SafetensorError, ImportError, FloatingPointError)
ALLOCATOR_FAILURE = "DefaultCPUAllocator"
"""On a CPU, PyTorch has no exception class of its own for that."""


@dataclass(frozen=True)
class Command:
    summary: str
    functions: tuple[str, ...]
    """Each as `module:name`, imported when it is needed."""
    examples: tuple[str, ...]
    positional: tuple[str, ...] = ()


COMMANDS = {
    "demo": Command(
        "train, reload and use both models on text that ships with Python",
        ("cli.demo:demo",),
        ("", "--output-dir demo-output"),
    ),
    "train": Command(
        "train Transformer-XL on a corpus",
        ("language.jobs:train",),
        (
            "--preset transfo-xl-tiny --train-file train.txt --output-dir model",
            "--model model --train-file more.txt --output-dir tuned",
            "--output-dir model --resume-from-checkpoint",
        ),
    ),
    "pretrain": Command(
        "pretrain XLNet with the permutation objective",
        ("language.jobs:pretrain",),
        (
            "--preset xlnet-tiny --train-file train.txt --output-dir xlnet",
            "--output-dir xlnet --resume-from-checkpoint",
        ),
    ),
    "finetune": Command(
        "fine-tune on a benchmark or your own files",
        ("tasks.finetuning:finetune",),
        (
            "--model xlnet/xlnet-base-cased --task sst2 --output-dir sst2",
            "--model xlnet --task classification --train-file train.csv --output-dir tuned",
        ),
    ),
    "evaluate": Command(
        "a language model's loss, or a fine-tuned model's scores",
        ("tasks.jobs:evaluate_task", "language.evaluation:evaluate_file"),
        ("--model model --file test.txt --mem-len 640", "--model tuned --file test.csv", "--model sst2 --task sst2"),
    ),
    "predict": Command(
        "predict for each row of a file",
        ("tasks.jobs:predict",),
        ("--model tuned --file new.csv --output-file labelled.csv",),
    ),
    "compare": Command(
        "run transformers' own XLNet and ours on your model and texts",
        ("tasks.comparison:compare",),
        ("--model tuned --file texts.csv", "--model tuned --file texts.csv --padding-side right"),
    ),
    "generate": Command(
        "continue a prompt",
        ("inference.jobs:generate_text",),
        ('--model model --prompt "The mill" --max-new-tokens 200 --stream', '--model on-ids --prompt "7 14 21"'),
    ),
    "fill": Command(
        "fill several blanks jointly with XLNet",
        ("inference.jobs:fill_text",),
        ('--model xlnet --text "The _ _ stands on the river."',),
    ),
    "score": Command(
        "the log-probability of texts",
        ("inference.jobs:score_texts",),
        ('--model model --text "the mill turns" "turns mill the"', "--model model --file lines.txt"),
    ),
    "inspect": Command(
        "draw a model's attention on a text",
        ("inference.inspection:inspect_model",),
        ('--model model --text "the miller sold flour near the bridge"',),
    ),
    "export": Command(
        "write a folder that ONNX Runtime serves without PyTorch",
        ("serving.job:export_model",),
        ("--model tuned --output-dir served",),
    ),
    "convert": Command(
        "convert an original checkpoint",
        ("cli.commands:convert",),
        ("xlnet_cased_L-12_H-768_A-12.zip xlnet-base",),
        ("source", "dest"),
    ),
    "push": Command(
        "push a model folder to the Hub",
        ("hub.pushing:push",),
        ("model my-name/my-model", "model my-name/my-model --public"),
        ("folder", "repo_id"),
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a wrong command line, 1 for any other error, and 128 plus a signal's number."""
    _prepare_terminal()
    line = list(sys.argv[1:] if argv is None else argv)
    name, *words = [word for word in line if word != "--traceback"] or ["--help"]
    if name in ("-h", "--help", "--help-all", "--version"):
        _show(_version() if name == "--version" else _overview())
        return 0
    try:
        if name not in COMMANDS:
            raise UsageError(f"there is no command {name!r}. Choose from: {', '.join(COMMANDS)}.")
        function, options = _parse(name, words)
        wants_json = options.pop("json", False)
        with redirect_stdout(sys.stderr):  # Libraries print their progress.
            result = function(**options)
    except (*MISTAKES, KeyboardInterrupt, MemoryError, RuntimeError) as error:
        if isinstance(error, (MemoryError, RuntimeError)) and not isinstance(error, MISTAKES):
            if not (isinstance(error, (MemoryError, torch.OutOfMemoryError)) or ALLOCATOR_FAILURE in str(error)):
                raise
            error = MemoryError(f"Out of memory. Use a smaller model, batch size or length. {error}")
        if "--traceback" in line:
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
        if isinstance(error, KeyboardInterrupt):
            print(f"transformers-xl: interrupted. {printable(str(error))}".rstrip(), file=sys.stderr)
            return 128 + getattr(error, "signal_number", signal.SIGINT)
        print(f"transformers-xl: error: {one_line(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    if int(os.environ.get("RANK", 0)) == 0:
        _show(json.dumps(plain(result)) if wants_json else result["text"] if name == "generate" else as_tables(result))
    if argv is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _prepare_terminal() -> None:
    """Warnings name the user's files. And on Windows, redirected output has an encoding that lacks most characters."""
    if logging.lastResort:
        logging.lastResort.setFormatter(_PrintableFormatter())
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _show(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:  # A reader such as `head` has had enough. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _overview() -> str:
    lines = [f"  {name:10}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: transformers-xl COMMAND [options]", "", *lines, "", "Each command has its own --help."])


def _version() -> str:
    return f"{metadata.version('transformers-xl')}\nCPU kernels: {library.status()}"


def _load(reference: str) -> Callable[..., Any]:
    module, name = reference.split(":")
    function: Callable[..., Any] = getattr(import_module(f"..{module}", __package__), name)
    return function


def _parse(name: str, words: Sequence[str]) -> tuple[Callable[..., Any], dict[str, Any]]:
    command = COMMANDS[name]
    functions = [_load(reference) for reference in command.functions]
    described = [_load("conversion.converter:convert"), _hub_options] if name == "convert" else functions
    parser = Parser(
        described, command.positional, command.examples, prog=f"transformers-xl {name}", description=command.summary
    )
    options = parser.parse(words)
    if name != "evaluate":
        return functions[0], options
    if "model" not in options:
        parser.error("the following arguments are required: --model")
    return partial(_evaluate, parser, *functions), options


def _evaluate(parser: Parser, on_task: Callable[..., Any], on_text: Callable[..., Any], /, **options: Any) -> Any:
    """A model with a task's head gets that task's scores, and a language model its loss."""
    if "task" in options:
        function, mode = on_task, "--task"
    elif _load("tasks.configuring:has_task_head")(load_config(options["model"])):
        function, mode = on_task, "a fine-tuned model"
    else:
        function, mode = on_text, "a language model"
        if not options.keys() & {"file", "dataset_name"}:
            parser.error("a language model needs --file or --dataset-name")
    if len(options.get("file", ())) == 1:
        options["file"] = options["file"][0]
    elif function is on_task and "file" in options:
        parser.error(f"{mode} takes one --file")
    for option in options.keys() - inspect.signature(function).parameters.keys():
        parser.error(f"{flag(option)} does not go with {mode}")
    return function(**options)


def _hub_options(
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_token: str | None = None,
    hub_private_repo: bool | None = None,
    public: bool = False,
) -> dict[str, Any] | None:
    """Trainer's names for the arguments of `push`.

    Args:
        push_to_hub: Push the result to the Hub.
        hub_model_id: The repository, by default the folder's name.
        hub_token: A Hub token, in place of the saved login.
        hub_private_repo: Refuse a repository that exists and is public.
        public: Make a new repository public. By default it is private.
    """
    if not push_to_hub:
        refuse_unused("without --push-to-hub", public=public, hub_model_id=hub_model_id)
        return None
    return {"repo_id": hub_model_id, "token": hub_token, "private": wants_privacy(public, hub_private_repo)}


def convert(**options: Any) -> dict[str, Any]:
    pushing = _hub_options(**{name: options.pop(name) for name in list(options) if "hub" in name or name == "public"})
    if "labels" in options:
        options["labels"] = [label.strip() for word in options["labels"] for label in word.split(",") if label.strip()]
    report: dict[str, Any] = _load("conversion.converter:convert")(**options)
    return report if pushing is None else report | push(options["dest"], **pushing)
