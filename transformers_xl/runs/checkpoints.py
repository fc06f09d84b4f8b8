"""A Trainer whose checkpoints are whole and finite, and which resumes from them exactly."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments

from ..saving import commit, remove
from .manifest import write_manifest
from .processes import from_all, holding, mirror, staging_in
from .progress import without_library_bars
from .record import FORMAT, STATE, Checkpoint, Record, checkpoints_in, whole_checkpoint
from .supported import EVERY_TRAINER, Rules, check_arguments, set_metric_direction
from .uploading import UploadingTrainer
from .watch import Watch

logger = logging.getLogger(__name__)


class ResumingTrainer(UploadingTrainer):
    """Writes each checkpoint aside and moves it in whole, stops when the loss is not finite, and saves on a signal."""

    unsupported: ClassVar[Rules] = {}

    def __init__(self, model: Any = None, args: TrainingArguments | None = None, *more: Any, **kwargs: Any) -> None:
        if args is not None:
            check_arguments(args, {**EVERY_TRAINER, **self.unsupported})
            set_metric_direction(args)
        super().__init__(model, args, *more, **kwargs)
        self.record, self.watch = Record(format=FORMAT), Watch(self)
        self.add_callback(self.watch)
        self.is_writer = self.is_world_process_zero()
        self._limit = self.args.save_total_limit
        self._staging: Path | None = None

    @property
    def folder(self) -> Path:
        return Path(str(self.args.output_dir))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train, as Trainer does.

        Args:
            resume_from_checkpoint: A checkpoint. True, or a run's folder, stands for its last whole one.
                By default it is the one in the arguments.
        """
        # A job holds its folder from its first check to its last file.
        with nullcontext(self.is_writer) if self.record.job else holding(self.folder) as self.is_writer:
            path = self._resume_from(resume_from_checkpoint)
            self._resume_own_state(path)
            self.watch.reset(path)
            # Trainer would rotate by the files' dates, and remove any folder whose name starts like a checkpoint's.
            self._limit, self.args.save_total_limit = self.args.save_total_limit, None
            try:
                with self.watch.catching_signals():
                    output = super().train(str(path) if path else None, *args, **kwargs)
            finally:
                self.args.save_total_limit = self._limit
        self.watch.check_weights()
        return output

    def _resume_from(self, request: Any) -> Path | None:
        if not (request := self.args.resume_from_checkpoint if request is None else request):
            return None
        asked = self.folder if request is True else Path(request)
        if checkpoint := whole_checkpoint(asked):
            self.record.run, self.record.format = checkpoint.record.run, checkpoint.record.format
            self.resumes_linear_format = checkpoint.record.format == 2
            return checkpoint.path
        if request is not True and not asked.is_dir():
            raise FileNotFoundError(f"There is no checkpoint at {asked}.")
        logger.warning("There is no checkpoint in %s, so training starts from the beginning.", asked)
        return None

    def _resume_own_state(self, checkpoint: Path | None) -> None:
        """Load what a subclass adds to checkpoints, or start afresh."""

    def _init_training_state(self, max_steps: int, *args: object, **kwargs: object) -> Any:
        position = super()._init_training_state(max_steps, *args, **kwargs)
        state = self.state
        if state.global_step > max_steps:
            raise ValueError(f"The checkpoint is at step {state.global_step}, past this run's end at step {max_steps}.")
        state.compute_steps(self.args, max_steps)  # Trainer would keep the stored intervals.
        if state.best_global_step and self.watch.last_good:  # The folder may have moved, or be another on this node.
            best = self.watch.last_good.with_name(f"checkpoint-{state.best_global_step}")
            state.best_model_checkpoint = str(best) if (best / STATE).exists() else state.best_model_checkpoint
        return position

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """A tied weight is saved once, so it is not missing under its other names."""
        tied = getattr(self.model, "all_tied_weights_keys", ())
        load_result.missing_keys[:] = [name for name in load_result.missing_keys if name not in tied]
        super()._issue_warnings_after_load(load_result)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """This run's rates are noted here, since DeepSpeed then loads a checkpoint's over them."""
        schedule = super().create_scheduler(*args, **kwargs)
        self._rates = list(getattr(getattr(schedule, "scheduler", schedule), "base_lrs", ()))
        return schedule

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The rates are this run's, at the checkpoint's place in this run's schedule."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(schedule := getattr(self.lr_scheduler, "scheduler", self.lr_scheduler), LambdaLR):
            optimizer, schedule.base_lrs = schedule.optimizer, self._rates
            for group, rate, factor in zip(optimizer.param_groups, self._rates, schedule.lr_lambdas, strict=True):
                group["initial_lr"], group["lr"] = rate, rate * factor(schedule.last_epoch)
            schedule._last_lr = [group["lr"] for group in optimizer.param_groups]

    def _run_epoch(self, *args: object, **kwargs: object) -> None:
        if self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
            super()._run_epoch(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.watch.losses.append(loss)
        return loss

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    @contextmanager
    def saving(self, what: str) -> Iterator[None]:
        """torch and safetensors each have their own error for a full disk.

        Args:
            what: Names what is being saved, for the message.
        """
        try:
            with without_library_bars():
                yield
        except (OSError, RuntimeError, SafetensorError) as error:
            raise OSError(f"Could not save {what} in {self.folder} ({error}). {self.watch.what_is_kept}.") from error

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.watch.check_weights()
        state, folder = self.state, Path(self._get_output_dir(trial))
        path = folder / f"checkpoint-{state.global_step}"
        serial = max(from_all(max((found.record.serial for found in checkpoints_in(folder)), default=0)))
        self.record = replace(self.record, serial=serial + 1)
        with self.saving(path.name), staging_in(folder, self.is_writer) as staging:
            staged, self._staging = staging / path.name, staging
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staging = None
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(path)
            if self.is_world_process_zero():
                self._complete(staged)
            mirror(staged, self.is_writer)
            if self.is_writer:
                write_manifest(staged)
                commit(folder, stale=Checkpoint(path).files())
        from_all(None)  # No node deletes a checkpoint before every node has the new one.
        self.watch.last_good = path
        self.push_checkpoint(path)
        if self.is_writer:
            self.remove_old_checkpoints(folder)
        from_all(None)

    def _complete(self, staged: Path) -> None:
        self.state.save_to_json(str(staged / STATE))  # Now with the best checkpoint's final path.
        self.record.write(staged)
        model: Any = self.model
        if not (staged / "config.json").exists() and hasattr(model, "config"):  # An adapter's checkpoint has none.
            model.config.to_json_file(staged / "config.json")

    def remove_old_checkpoints(self, folder: Path) -> None:
        """Those of a run that this one replaces, and its own past the limit, but never the last or the best.

        Args:
            folder: The run's output folder.
        """
        found, best = checkpoints_in(folder), Path(self.state.best_model_checkpoint or "").name
        own = [one for one in found if one.record.run == self.record.run and (one.path / STATE).exists()]
        needed = own[:1] + [one for one in own[1:] if one.path.name == best]
        spare = [one for one in own if one not in needed]
        limit = self._limit if self._limit and self._limit > 0 else len(own)
        kept = needed + spare[: max(0, limit - len(needed))]
        for checkpoint in reversed(found):
            if checkpoint not in kept and (self.record.job or checkpoint in own):
                remove(folder, checkpoint.files())
