"""Showing how training goes: a bar while it runs, a picture afterwards, and reporters such as MLflow."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.utils import logging

from .settings import plain

UNSHOWN = re.compile(r"epoch|.*_runtime|.*_(samples|steps)_per_second")
SHORT_NAMES = {"bits_per_token": "bits", "learning_rate": "rate", "grad_norm": "norm", "tokens_per_second": "tokens/s"}


class Progress(TrainerCallback):
    """One line on standard error for each log entry, and a bar if that is a terminal."""

    def __init__(self) -> None:
        self.bar = tqdm(disable=True)

    def close(self) -> None:
        self.bar.close()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        hidden = args.disable_tqdm or not state.is_world_process_zero or None
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", leave=False, disable=hidden)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.bar.update()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.close()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = {name: value for name, value in kwargs["logs"].items() if not UNSHOWN.fullmatch(name)}
        if state.is_world_process_zero and "train_loss" not in logs:
            cells = [
                f"{SHORT_NAMES.get(name, name)} {_number(value)}" for name, value in logs.items() if value is not None
            ]
            tqdm.write("  ".join([f"step {state.global_step}/{state.max_steps}", *cells]), sys.stderr)


def _number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


@contextmanager
def without_library_bars() -> Iterator[None]:
    """transformers draws a bar for every model that it reads or writes."""
    were_shown = logging.is_progress_bar_enabled()
    if were_shown:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()


def draw_loss(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Draw Trainer's logged losses, if there are any and matplotlib is installed."""
    curves = {
        label: points
        for label, key in (("training", "loss"), ("validation", "eval_loss"))
        if (points := [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None])
    }
    if not curves or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), label=label, marker="o" if len(points) < 30 else None, markersize=4)
    axes.set(xlabel="step", ylabel="loss", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def report_whole_job(trainer: Trainer, options: Mapping[str, object], job: ExitStack) -> None:
    """Reporters get the job's options with Trainer's, and stay open until the saved model has been scored."""
    described: Any = copy(trainer.args)
    shown = {name: plain(value) for name, value in options.items() if value is not None}
    described.to_dict = lambda: trainer.args.to_dict() | shown

    def extend(reporter: Any) -> None:
        begin, end = reporter.on_train_begin, reporter.on_train_end

        def end_with_the_job(*args: object, **kwargs: object) -> None:
            job.callback(end, *args, **kwargs)

        reporter.on_train_begin = lambda _, *args, **kwargs: begin(described, *args, **kwargs)
        reporter.on_train_end = end_with_the_job

    classes = tuple(get_reporting_integration_callbacks(trainer.args.report_to))
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, classes):
            extend(callback)
