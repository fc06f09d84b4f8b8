"""The trainer under every job. It holds all that they change in transformers' Trainer, and calls helpers for it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainingArguments

from ..files.processes import from_all, holding, mirror, staging_in
from ..files.record import FORMAT, Record, write_manifest
from ..files.saving import commit, naming_failure
from .checkpoints import STATE, Checkpoint, checkpoints_in, remove_old_checkpoints, whole_checkpoint
from .migrations import fit_to_sharded_state
from .progress import without_library_bars
from .sharding import Sharding, check_fsdp
from .supported import EVERY_TRAINER, Rules, check_arguments, set_metric_direction
from .uploading import create_repository, upload, upload_checkpoint
from .watch import Watch

logger = logging.getLogger(__name__)


class BaseTrainer(Trainer):
    """Writes each checkpoint aside and moves it in whole, and resumes from it exactly.

    `watch` stops the run when its loss is not finite or a signal comes. `sharding` deals with FSDP and DeepSpeed.
    """

    unsupported: ClassVar[Rules] = {}

    def __init__(self, model: Any = None, args: TrainingArguments | None = None, *more: Any, **kwargs: Any) -> None:
        if args is not None:
            check_arguments(args, {**EVERY_TRAINER, **self.unsupported})
            set_metric_direction(args)
        super().__init__(model, args, *more, **kwargs)
        self.record, self.watch, self.sharding = Record(format=FORMAT), Watch(self), Sharding(self)
        self.add_callback(self.watch)
        self.is_writer = self.is_world_process_zero()
        self._limit = self.args.save_total_limit
        self._staging: Path | None = None

    @property
    def folder(self) -> Path:
        return Path(str(self.args.output_dir))

    @property
    def is_sharded(self) -> bool:
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        check_fsdp(self)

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

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_sharded:
            fit_to_sharded_state(self.model, self.record)
        with self.sharding.handing_over():
            return super()._prepare_for_training(*args, **kwargs)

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

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Each forward pass of a sharded model waits for all processes, but their shares of a data set may differ."""
        with self.sharding.without_engine(self.args.device):
            return super()._evaluate(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save an ordinary model folder, and push it if the arguments say so. Every process must call it.

        Args:
            output_dir: Where to, by default the run's folder.
            _internal_call: Do not push, whatever the arguments say.
        """
        token, self.args.hub_token = self.args.hub_token, None  # Trainer pickles its arguments beside the model.
        try:
            if self.sharding.skeleton is None:
                super().save_model(output_dir, _internal_call=True)
            else:
                with self.sharding.without_engine("cpu"):
                    self._save(output_dir)
        finally:
            self.args.hub_token = token
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    @contextmanager
    def saving(self, what: str) -> Iterator[None]:
        """If saving fails, say where, and which checkpoint is kept.

        Args:
            what: Names what is being saved, for the message.
        """
        with naming_failure(what, self.folder, f"{self.watch.what_is_kept}."), without_library_bars():
            yield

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
        self.watch.last_good = path
        upload_checkpoint(self, path)
        self.remove_old_checkpoints(folder)

    def _complete(self, staged: Path) -> None:
        self.state.save_to_json(str(staged / STATE))  # Now with the best checkpoint's final path.
        self.record.write(staged)
        model: Any = self.model
        if not (staged / "config.json").exists() and hasattr(model, "config"):  # An adapter's checkpoint has none.
            model.config.to_json_file(staged / "config.json")

    def remove_old_checkpoints(self, folder: Path) -> None:
        """Keep the last ones and the best. Every process must call it.

        Args:
            folder: The run's output folder.
        """
        from_all(None)  # No node deletes anything before every node has the new files.
        if self.is_writer:
            remove_old_checkpoints(folder, self.record, self.state.best_model_checkpoint, self._limit)
        from_all(None)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Overridden because Trainer would copy the weights into the output folder, and upload all of that."""

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, so that a wrong name or token shows before training.

        Args:
            token: In place of the arguments' `hub_token`.
            private: In place of their `hub_private_repo`.
        """
        if self.is_world_process_zero():
            create_repository(self, token, private)

    def push_to_hub(  # type: ignore[override]
        self,
        commit_message: str | None = "End of training",
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        """Upload the model, its tokenizer and a card. Every process must call it.

        Args:
            commit_message: The message of the commit.
            token, revision, private: In place of the arguments' `hub_token`, `hub_revision` and `hub_private_repo`.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.init_hf_repo(token, private)
        return upload(self, self.folder, commit_message or "End of training", token, revision)
