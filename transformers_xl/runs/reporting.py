"""Telling MLflow, TensorBoard and Trainer's other reporters about the whole job, and not only its training loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from copy import copy
from typing import Any

from transformers import Trainer
from transformers.integrations.integration_utils import get_reporting_integration_callbacks

from .settings import plain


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
