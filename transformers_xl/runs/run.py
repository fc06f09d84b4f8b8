"""The life cycle that `train`, `pretrain` and `finetune` share: check, then write, then delete."""

import functools
import hashlib
import inspect
import json
import logging
import shlex
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np
from transformers import PrinterCallback, ProgressCallback, TrainingArguments, set_seed

from ..hub.pushing import push
from . import output, processes, settings
from .checkpoints import ResumingTrainer
from .loading import load_config, load_tokenizer
from .presets import Preset
from .progress import Progress
from .record import Checkpoint, Record, checkpoints_in, whole_checkpoint
from .watch import Interrupted

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
Results = dict[str, Any]
LAST_CHECKPOINT = ("true", "last", "latest", "auto")
UNRECORDED_RECIPE = ("tokenizer", "eval_mem_len", "seq_len", "reuse_len", "num_predict", "vocab_size")
"""All that a preset's `data` could hold for a run that has no record."""


class _AlreadyFinished(Exception):
    """Ends a job whose checks have passed, and which has nothing left to do."""


def training_job(
    may_change: Collection[str] = (),
) -> Callable[[Callable[Concatenate["Run", P], Results]], Callable[P, Results]]:
    """Pass a job its `Run`, and on a resume the stored value of each option that is not given.

    Args:
        may_change: The job's own options that may differ on a resume, such as where its data lies.
    """

    def decorate(job: Callable[Concatenate[Run, P], Results]) -> Callable[P, Results]:
        whole = inspect.signature(job, eval_str=True)
        signature = whole.replace(parameters=list(whole.parameters.values())[1:])
        defaults = {p.name: p.default for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY}

        @functools.wraps(job)
        def started(**given: object) -> Results:
            if "output_dir" not in given:
                signature.bind(**given)
            with Run(job.__name__, defaults, given, may_change) as run:
                try:
                    return cast(Callable[..., Results], job)(run, **run.options, **run.given)
                except _AlreadyFinished as finished:
                    return run.pushed(finished.args[0] | {"output_dir": str(run.folder)})

        cast(Any, started).__signature__ = signature
        return cast(Callable[P, Results], started)

    return decorate


class Run(ExitStack):
    """One launch of a job. Nothing on disk changes before `train`, so that every check can come first.

    Attributes:
        checkpoint: The one that the run goes on from, if any.
        staging: After `train`, where the first process may put more files for the output folder.
    """

    def __init__(
        self, job: str, defaults: Mapping[str, Any], given: Mapping[str, Any], may_change: Collection[str]
    ) -> None:
        super().__init__()
        self.folder = Path(given["output_dir"]).expanduser()
        self._typed = {name: value for name, value in given.items() if name not in defaults}
        options = {name: value for name, value in given.items() if name in defaults and value is not None}
        processes.join(self._typed)
        self._found = self._find_checkpoint(bool(given.get("overwrite_output_dir")), options.get("tokenizer"))
        self.checkpoint = self._found and self._found.path
        stored = self._stored = self._found.record if self._found else Record(processes.from_all(uuid.uuid4().hex)[0])
        if stored.job not in (None, job):
            raise ValueError(f"{self.checkpoint} belongs to a run of `{stored.job}`, not of `{job}`.")

        own = [name for name in defaults if name not in ("output_dir", "overwrite_output_dir")]
        self.options = {**defaults, **{name: stored.options[name] for name in own if name in stored.options}, **options}
        if missing := [name for name, value in self.options.items() if value is inspect.Parameter.empty]:
            raise ValueError(f"{settings.flag(missing[0])} is required, unless a run that recorded it is resumed.")
        self.given = stored.given | self._typed
        self.record = replace(stored, job=job, data=dict(stored.data), kept=dict(stored.kept))
        self.record.options = {name: settings.plain(self.options[name]) for name in own}
        self.record.given = settings.storable(self.given)
        self._applied: list[str] = []
        if stored.job:  # An option that is newer than the record had its default.
            changed = settings.differences({**defaults, **stored.options}, self.options, own)
            self._accept(changed, refused=changed.keys() - set(may_change))

    def _find_checkpoint(self, overwrite: bool, tokenizer: Any) -> Checkpoint | None:
        request, found = self._typed.get("resume_from_checkpoint"), None
        if request and str(request).lower() != "false":
            path = self.folder if str(request).lower() in LAST_CHECKPOINT else Path(request).expanduser()
            found = whole_checkpoint(path, bool(self._typed.get("save_only_model")))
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
            if preset and self.checkpoint:
                preset = replace(preset, data={k: v for k, v in preset.data.items() if k in UNRECORDED_RECIPE})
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
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, default=str).encode())
        fingerprint = self.record.data[name] = digest.hexdigest()
        if len(set(processes.from_all(fingerprint))) > 1:
            raise ValueError(f"The {name} is not the same on every node.")
        if self._stored.data.get(name, fingerprint) != fingerprint:
            allowed = may_change or self._typed.get("ignore_data_skip")
            self._accept({name: f"the {name} has changed, in content or in order"}, refused=() if allowed else [name])

    def training_arguments(self, defaults: Mapping[str, object]) -> TrainingArguments:
        """The user's arguments over the recipe's `defaults`, or on a resume over the stored ones."""
        count, stored, batch = len(processes.from_all(None)), self._stored.arguments, self._stored.batch
        if self.checkpoint and not self._stored.job:
            logger.warning("%s has no record of its data and options. Pass the same as before.", self.checkpoint)
            stored, former_count = settings.pickled_arguments(self.checkpoint)
            batch = stored.get(settings.PER_DEVICE, 0) * stored.get(settings.ACCUMULATION, 0) * former_count
        if batch:
            merged = settings.resumed_arguments(
                {**defaults, **stored} if not self._stored.job else stored, batch, self._typed, count
            )
        else:
            merged = settings.new_arguments(defaults, self.given, count)
        made = self.arguments = settings.on_this_machine(self.folder, merged)
        self.record.arguments = settings.storable(merged)
        self.record.batch = made.train_batch_size * made.gradient_accumulation_steps * made.world_size
        self._resized = False
        if batch:
            names = [name for name in settings.storable(self._typed) if self._stored.job or name in stored]
            before = {name: stored.get(name, settings.default_of(name)) for name in (*names, *settings.LENGTH)}
            changed = settings.differences(before, merged, names)
            fixed = list(settings.FIXED)
            if made.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):  # These keep the rate as their state.
                fixed.append("learning_rate")
            if self.record.batch != batch:
                changed["batch"] = f"the batch, over all processes, was {batch} and is now {self.record.batch}"
                fixed += [] if made.ignore_data_skip else ["batch"]
            self._accept(changed, refused=fixed)
            self._resized = any(before[name] != getattr(made, name) for name in settings.LENGTH)
        set_seed(made.seed)
        return made

    def _final_results(self) -> Results | None:
        """The results in the folder, if they came from the checkpoint that the run goes on from."""
        if not self._found or self._resized or not (self.folder / "config.json").exists():
            return None
        final = Record.read(self.folder)
        if final.results is not None:
            return final.results if (final.run, final.serial) == (self._stored.run, self._stored.serial) else None
        results = None if self._stored.job else output.unrecorded_results(self.folder)
        return results if results and results["steps"] == self._found.age[1] else None

    def train(self, trainer: ResumingTrainer) -> Results:
        """Train to the end. A run that had reached it returns from the job here, with its stored results."""
        if all(results := processes.from_all(self._final_results())):
            ignored = f" Not applied: {'; '.join(self._applied)}." if self._applied else ""
            logger.warning("The run in %s has finished. To train on, raise --max-steps.%s", self.folder, ignored)
            raise _AlreadyFinished(results[0])
        if self.checkpoint and processes.rank() == 0:
            logger.warning("Resuming from %s%s", self.checkpoint, "".join(f"; {text}" for text in self._applied) + ".")
        trainer.record = self.record
        for stock in (PrinterCallback, ProgressCallback):
            if trainer.pop_callback(stock):
                trainer.add_callback(self.enter_context(closing(Progress())))
        try:
            outcome = trainer.train(resume_from_checkpoint=self.checkpoint)
        except Interrupted as stop:
            words = ["transformers-xl", str(self.record.job), "--output-dir", str(self.folder)]
            words += ["--resume-from-checkpoint", *["--push-to-hub"] * self.arguments.push_to_hub]
            launcher = " with the same launcher" * (self.arguments.world_size > 1)
            raise Interrupted(f"{stop} To go on{launcher}: {shlex.join(words)}", stop.signal_number) from None
        self.staging = self.enter_context(processes.staging_in(self.folder, trainer.is_writer))
        trainer.unshard()
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return {
            "steps": outcome.global_step,
            "train_loss": outcome.training_loss or (logged[-1] if logged else None),  # No step may have been left.
            "train_seconds": outcome.metrics["train_runtime"],
        }

    def finish(
        self, trainer: ResumingTrainer, results: Results, scores: Mapping[str, Any], origin: str, **card: Any
    ) -> Results:
        """Save the model with its card, results and loss curve. Push last, so that a failed push loses nothing."""
        if scores.get("loss") is not None and not np.isfinite(scores["loss"]):
            trainer.watch.fail("The validation loss is")
        with trainer.saving("the model"):
            results = output.save(trainer, self.staging, {**scores, **results}, scores, origin, card)
        return self.pushed(results | {"output_dir": str(self.folder)})

    def pushed(self, results: Results) -> Results:
        arguments = self.arguments
        if not arguments.push_to_hub or processes.rank():
            return results
        options: dict[str, Any] = {"private": arguments.hub_private_repo, "token": arguments.hub_token}
        return results | push(self.folder, arguments.hub_model_id, revision=arguments.hub_revision, **options)
