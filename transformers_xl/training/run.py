"""The life cycle that `train`, `pretrain` and `finetune` share: check, then write, then delete."""

import functools
import inspect
import logging
import math
import os
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from transformers import PrinterCallback, ProgressCallback, TrainingArguments, set_seed

from ..files import processes
from ..files.display import command_line
from ..files.record import FORMAT, Record, fingerprint
from ..hub.pushing import push, wants_privacy
from ..loading.models import load_config, load_tokenizer
from ..options.declaring import Keywords, Own, Results, describe, flag, parse_overrides, refuse_unused
from ..options.presets import Preset
from . import output, settings
from .checkpoints import Checkpoint, checkpoints_in, whole_checkpoint
from .migrations import Conventions, upgraded
from .progress import Progress, report_whole_job
from .supported import is_better_when_greater
from .trainer import BaseTrainer
from .watch import Interrupted

logger = logging.getLogger(__name__)
T = TypeVar("T")
LAST_CHECKPOINT = ("true", "last", "latest", "auto")
ABOUT_ONE_LAUNCH = ("output_dir", "overwrite_output_dir", "public", "callbacks", "compute_metrics")
"""The jobs' own options that a run does not store."""
IN_MEMORY = "<a Python object>"
"""What records and reporters get in place of a DataFrame or other rows of data."""


class _AlreadyFinished(Exception):
    """Ends a job whose checks have passed, and which has nothing left to do."""


def training_job(
    options: Callable[Keywords, Own], may_change: Collection[str] = (), tables: Collection[str] = ()
) -> Callable[[Callable[["Run", Own], Results]], Callable[Keywords, Results]]:
    """As `job`, but also pass the `Run`, and on a resume the stored value of each option that is not given.

    Args:
        may_change: The job's own options that may differ on a resume, such as where its data lies.
        tables: Its options that take a path or the rows themselves. Rows are never stored.
    """

    def decorate(job: Callable[[Run, Own], Results]) -> Callable[Keywords, Results]:
        @functools.wraps(job)
        def started(**given: object) -> Results:
            if "output_dir" not in given:
                signature.bind(**given)
            with ExitStack() as resources:
                run = Run(job.__name__, defaults, given, may_change, tables, resources)
                own = cast(Callable[..., Own], options)(**run.options)
                own.given = {name for name, value in given.items() if value is not None}
                try:
                    return job(run, own)
                except _AlreadyFinished as finished:
                    return run.pushed(finished.args[0] | {"output_dir": str(run.folder)})

        describe(started, options, takes_arguments=True)
        signature = inspect.signature(started)
        defaults = {p.name: p.default for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY}
        return cast(Callable[Keywords, Results], started)

    return decorate


class Run:
    """One launch of a job. It locks its folder, but changes nothing there before `train`, so every check comes first.

    Attributes:
        checkpoint: The one that the run goes on from, if any.
        conventions: How it reads and splits its data.
        staging: After `train`, where the first process may put more files for the output folder.
    """

    def __init__(
        self,
        job: str,
        defaults: Mapping[str, Any],
        given: Mapping[str, Any],
        may_change: Collection[str],
        tables: Collection[str],
        resources: ExitStack,
    ) -> None:
        self.folder, self._resources = Path(given["output_dir"]).expanduser(), resources
        self._typed = {name: value for name, value in given.items() if name not in defaults}
        options = {name: value for name, value in given.items() if name in defaults and value is not None}
        if isinstance(options.get("config_overrides"), str):
            options["config_overrides"] = parse_overrides(options["config_overrides"])
        processes.join(self._typed)
        self._is_writer = resources.enter_context(processes.holding(self.folder))
        self._found = self._find_checkpoint(bool(given.get("overwrite_output_dir")), options.get("tokenizer"))
        self.checkpoint = self._found.path if self._found else None
        new = Record(processes.from_all(uuid.uuid4().hex)[0], format=FORMAT)
        self._stored, self.conventions = upgraded(self._found) if self._found else (new, Conventions())
        stored = self._stored
        if stored.job not in (None, job):
            raise ValueError(f"{self.checkpoint} belongs to a run of `{stored.job}`, not of `{job}`.")

        own = [name for name in defaults if name not in ABOUT_ONE_LAUNCH]
        self.options = {**defaults, **{name: stored.options[name] for name in own if name in stored.options}, **options}
        if missing := [name for name, value in self.options.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"{flag(missing[0])} is required, unless a run that recorded it is resumed.")
        self.given = stored.given | self._typed
        self.record = replace(stored, job=job, data=dict(stored.data), kept=dict(stored.kept))
        self._in_memory = [name for name in tables if not isinstance(options.get(name, ""), (str, os.PathLike))]
        self.record.options = self._described(own)
        if lost := [name for name in tables if name not in options and stored.options.get(name) == IN_MEMORY]:
            raise ValueError(f"This run's {lost[0]} was a Python object, which is not stored. Pass it again to resume.")
        self.record.given = settings.storable(self.given)
        self._applied: list[str] = []
        self._has_new_length = False
        if stored.job:  # An option that is newer than the record had its default.
            changed = settings.differences({**defaults, **stored.options}, self.record.options, own)
            self._accept(changed, refused=changed.keys() - set(may_change))

    def _described(self, names: Iterable[str]) -> dict[str, Any]:
        """These options as JSON values."""
        return {name: IN_MEMORY if name in self._in_memory else settings.plain(self.options[name]) for name in names}

    def _find_checkpoint(self, overwrite: bool, tokenizer: Any) -> Checkpoint | None:
        request, found = self._typed.get("resume_from_checkpoint"), None
        if request and str(request).lower() != "false":
            path = self.folder if str(request).lower() in LAST_CHECKPOINT else Path(request).expanduser()
            found = whole_checkpoint(path)
            if found is None and path.resolve() != self.folder.resolve():
                raise FileNotFoundError(f"There is no checkpoint at {path}.")
            if found is None and (path / "config.json").exists() and not overwrite:
                raise FileExistsError(
                    f"{path} holds a model but no checkpoint to resume from. To train it further, pass it as --model "
                    "with another --output-dir. To replace it, pass --overwrite-output-dir."
                )
            if found is None:
                logger.warning("There is no checkpoint in %s, so training starts from the beginning.", path)
                overwrite = overwrite or not output.model_files_in(path)
        if found:
            newest = [checkpoint.record.run for checkpoint in checkpoints_in(self.folder)[:1]]
            is_home = found.path.resolve().parent == self.folder.resolve() or found.record.run in filter(None, newest)
            overwrite = overwrite or is_home
        output.check_folder(self.folder, overwrite, tokenizer and str(tokenizer))
        return found

    def _accept(self, changed: Mapping[str, str], refused: Collection[str]) -> None:
        if problems := [phrase for name, phrase in changed.items() if name in refused]:
            raise ValueError(
                f"Cannot resume from {self.checkpoint}: {'; '.join(problems)}. Resume with what the run began with, "
                "or pass the checkpoint as --model to begin a new run in another folder."
            )
        self._applied += changed.values()

    def keep(self, name: str, make: Callable[[], T]) -> T:
        """A JSON value that is made when the run begins, and is the same on every resume."""
        if name not in self.record.kept:
            self.record.kept[name] = settings.plain(make())
        return cast(T, self.record.kept[name])

    def recipe(self, make: Callable[[], T]) -> T:
        """The `Preset`, or None, as it was when the run began."""

        def fields() -> dict[str, Any] | None:
            preset = cast(Preset | None, make())
            if preset and (known := self.conventions.preset_fields):
                preset = replace(preset, data={name: value for name, value in preset.data.items() if name in known})
            return asdict(preset) if preset else None

        stored = self.keep("recipe", fields)
        return cast(T, stored and Preset(**stored))

    def tokenizer(self, make: Callable[[], Any]) -> Any:
        """The checkpoint's, or else a new one."""
        if self.checkpoint and (self.checkpoint / "tokenizer_config.json").exists():
            return load_tokenizer(self.checkpoint)
        return make()

    def config(self, make: Callable[[], Any], overrides: Mapping[str, Any] | None = None) -> Any:
        """The checkpoint's, with which the user's `overrides` must agree, or else a new one."""
        if not self.checkpoint:
            return make()
        config = load_config(self.checkpoint)
        if overrides and not self._stored.job:
            stored = {name: settings.plain(getattr(config, name, None)) for name in overrides}
            self._accept(settings.differences(stored, overrides, overrides), refused=overrides)
        return config

    def check_data(self, name: str, parts: Iterable[object], may_change: bool = False) -> None:
        """Record a fingerprint of arrays or JSON values, and compare it with the other nodes' and the stored one."""
        found = self.record.data[name] = fingerprint(parts)
        if len(set(processes.from_all(found))) > 1:
            raise ValueError(f"The {name} is not the same on every node.")
        if self._stored.data.get(name, found) != found:
            allowed = may_change or (name.endswith(" data") and self._typed.get("ignore_data_skip"))
            self._accept({name: f"the {name} has changed, in content or in order"}, refused=() if allowed else [name])

    def goes_on_with(self, name: str) -> bool:
        """Whether the run is resumed with the same data of this name, so that a newer rule must not stop it."""
        return name in self.conventions.unchecked_data or self._stored.data.get(name) == self.record.data[name]

    def check_validation_data(self, parts: Iterable[object]) -> None:
        """It may change on a resume, unless the best checkpoint is still to be picked by it."""
        may_change = not self.arguments.load_best_model_at_end or self.finished_results is not None
        self.check_data("validation data", parts, may_change)

    def training_arguments(self, defaults: Mapping[str, object]) -> TrainingArguments:
        """The user's arguments over the recipe's `defaults`, or on a resume over the stored ones."""
        stored, batch, count = self._stored.arguments, self._stored.batch, len(processes.from_all(None))
        if batch:  # Without a job's record, only some of the arguments are known.
            merged = settings.resumed_arguments(
                stored if self._stored.job else {**defaults, **stored}, batch, self._typed, count
            )
        else:
            merged = settings.new_arguments(defaults, self.given, count)
        made = self.arguments = settings.on_this_machine(self.folder, merged)
        made.hub_private_repo = wants_privacy(self.options["public"], self._typed.get("hub_private_repo"))
        if made.hub_private_repo is None and merged.get("hub_private_repo"):  # The run began with it.
            made.hub_private_repo = True
        self._refuse_ignored_arguments(made)
        self.record.arguments = settings.storable(merged)
        self.record.batch = made.train_batch_size * made.gradient_accumulation_steps * made.world_size
        if batch:
            self._check_changed_arguments(merged, batch)
        set_seed(made.seed)
        return made

    def _check_changed_arguments(self, merged: Mapping[str, Any], stored_batch: int) -> None:
        made, stored = self.arguments, self._stored.arguments
        names = [name for name in settings.storable(self._typed) if self._stored.job or name in stored]
        before = {name: stored.get(name, settings.default_of(name)) for name in (*names, *settings.LENGTH)}
        changed, fixed = settings.differences(before, merged, names), list(settings.FIXED)
        if made.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):  # These keep the rate as their state.
            fixed.append("learning_rate")
        if self.record.batch != stored_batch:
            changed["batch"] = f"the batch, over all processes, was {stored_batch} and is now {self.record.batch}"
            if not made.ignore_data_skip:
                fixed.append("batch")
        self._accept(changed, refused=fixed)
        self._has_new_length = any(before[name] != getattr(made, name) for name in settings.LENGTH)

    def _refuse_ignored_arguments(self, made: TrainingArguments) -> None:
        typed, metric = self._typed, made.metric_for_best_model
        refuse_unused("in --config-overrides. Use --bf16", dtype=(self.options["config_overrides"] or {}).get("dtype"))
        if typed.get("do_train") is False:
            raise ValueError(f"`{self.record.job}` always trains. Use `evaluate` or `predict` on a trained model.")
        if not made.push_to_hub:
            refuse_unused("without --push-to-hub", public=self.options["public"])
        if made.eval_strategy == "no" and typed.get("metric_for_best_model"):
            raise ValueError("--metric-for-best-model needs evaluations during training. Pass --eval-steps.")
        if metric and not self.options.get("compute_metrics"):  # Else the job must first see whose metric it is.
            self.check_direction(metric)

    def check_direction(self, metric: str) -> None:
        """We know whether one of our own metrics should rise or fall."""
        if self._typed.get("greater_is_better") not in (None, is_better_when_greater(metric)):
            better = "greater" if is_better_when_greater(metric) else "lower"
            raise ValueError(f"A {better} {metric} is better, so leave --greater-is-better out.")
        self.arguments.greater_is_better = is_better_when_greater(metric)

    def check_do_eval(self, has_validation_data: bool) -> None:
        """A job scores its validation data whenever it has any, so `--do-eval` can only agree with that."""
        if self._typed.get("do_eval") is True and not has_validation_data:
            raise ValueError("--do-eval needs validation data. Pass --validation-file.")
        if self._typed.get("do_eval") is False and has_validation_data:
            raise ValueError("Validation data is always scored. For no evaluation, leave that data out.")

    @functools.cached_property
    def finished_results(self) -> Results | None:
        """The results in the folder, if they came from the checkpoint that the run goes on from."""
        final = Record.read(self.folder)
        is_finished = self._found and not self._has_new_length and (self.folder / "config.json").exists()
        is_finished = is_finished and (final.run, final.serial) == (self._stored.run, self._stored.serial)
        results = processes.from_all(final.results if is_finished else None)
        return results[0] if all(results) else None

    def _asks_for_other_scores(self) -> bool:
        """Whether this launch evaluates or predicts on other data, or in another way, than the finished run did."""
        final, record = Record.read(self.folder), self.record
        changed = settings.differences(final.options, record.options, final.options.keys() & record.options.keys())
        changed |= settings.differences(final.arguments, record.arguments, ("per_device_eval_batch_size", "do_predict"))
        return bool(changed) or final.data != record.data

    def train(self, trainer: BaseTrainer, origin: str, **card: Any) -> Results:
        """Train to the end. A run that had reached it returns from the job here, unless it needs new scores.

        `origin` and `card` are what `model_card` says about the model.
        """
        self._card = {"model_id": str(self.folder), "origin": origin, **card}
        output.check_saving(trainer, self._card)
        if self.finished_results is not None and not any(processes.from_all(self._asks_for_other_scores())):
            ignored = f" Not applied: {'; '.join(self._applied)}." if self._applied else ""
            logger.warning("The run in %s has finished. To train on, raise --max-steps.%s", self.folder, ignored)
            raise _AlreadyFinished(self.finished_results)
        if self.checkpoint and processes.rank() == 0:
            logger.warning("Resuming from %s%s", self.checkpoint, "".join(f"; {text}" for text in self._applied) + ".")
        trainer.record, trainer.is_writer = self.record, self._is_writer
        for stock in (PrinterCallback, ProgressCallback):
            if trainer.pop_callback(stock):
                trainer.add_callback(self._resources.enter_context(closing(Progress())))
        report_whole_job(trainer, self._described(self.record.options), self._resources)
        try:
            outcome = trainer.train(resume_from_checkpoint=self.checkpoint)
        except Interrupted as stop:
            if self.arguments.save_only_model:  # Such a checkpoint cannot be resumed.
                raise
            raise Interrupted(f"{stop} {self._how_to_go_on()}", stop.signal_number) from None
        self.staging = self._resources.enter_context(processes.staging_in(self.folder, trainer.is_writer))
        trainer.sharding.end()
        if self.finished_results is not None:
            return {name: self.finished_results[name] for name in ("steps", "train_loss", "train_seconds")}
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return {
            "steps": outcome.global_step,
            "train_loss": outcome.training_loss or (logged[-1] if logged else None),  # No step may have been left.
            "train_seconds": outcome.metrics["train_runtime"],
        }

    def _how_to_go_on(self) -> str:
        words = ["transformers-xl", str(self.record.job), "--output-dir", str(self.folder), "--resume-from-checkpoint"]
        unstored = {"--push-to-hub": self.arguments.push_to_hub, "--public": self.options["public"]}
        words += [word for word, is_given in unstored.items() if is_given]
        launcher = " with the same launcher" if self.arguments.world_size > 1 else ""
        return f"To go on{launcher}: {command_line(words)}"

    def finish(self, trainer: BaseTrainer, results: Results, scores: Mapping[str, Any]) -> Results:
        """Save the model with its card, results and loss curve. Push last, so that a failed push loses nothing."""
        if scores.get("loss") is not None and not math.isfinite(scores["loss"]):
            trainer.watch.fail("The validation loss is")
        with trainer.saving("the model"):
            results = output.save(trainer, self.staging, {**scores, **results}, scores, self._card)
        return self.pushed(results | {"output_dir": str(self.folder)})

    def pushed(self, results: Results) -> Results:
        arguments = self.arguments
        if not arguments.push_to_hub or processes.rank():
            return results
        options: dict[str, Any] = {"private": arguments.hub_private_repo, "token": arguments.hub_token}
        return results | push(self.folder, arguments.hub_model_id, revision=arguments.hub_revision, **options)
