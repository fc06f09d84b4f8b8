"""Stopping a run whose numbers are no longer finite, or whose process is told to end."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .sharding import local_shard

logger = logging.getLogger(__name__)
MAX_SKIPPED_STEPS = 50
"""Each skip halves float16's loss scale, so a loss that overflows this often in a row is not the scale's fault."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, after a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """A signal to the whole job also reaches the data loader's workers, which must feed the run until it has saved."""

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_only_the_parent, daemon=True).start()
    elif hasattr(os, "setpgid"):  # macOS does not tell who sent a signal.
        os.setpgid(0, 0)
    if worker_init_fn:
        worker_init_fn(worker)


class _ShieldedProcess(SpawnProcess):
    """A spawned worker imports for seconds before `_start_worker`. It inherits this mask, and so do its threads."""

    def start(self) -> None:
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class _ShieldedSpawning(SpawnContext):
    """It also stands in for a fork server, the default since Python 3.14, which a signal to the whole job would end."""

    Process = _ShieldedProcess if hasattr(signal, "sigwaitinfo") else SpawnProcess


class Watch(TrainerCallback):
    """The processes pool what they saw after each step, so that all stop at the same one."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.reset(None)

    def reset(self, checkpoint: Path | None) -> None:
        self.last_good = checkpoint
        self.losses: list[Tensor] = []
        self.skipped = self.signal_here = self.signal = 0
        self.stopping = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Python allows handlers in the main thread alone."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note_signal(self, number: int, _: object) -> None:
        if self.signal_here and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_here = number
        logger.warning("Saving a checkpoint after this step. Ctrl-C stops at once, without it.")

    def _largest(self, *values: Tensor | int) -> list[int]:
        """Each value's maximum over the processes."""
        mine = torch.stack([torch.as_tensor(value).to(self.trainer.args.device, torch.int32) for value in values])
        if self.trainer.args.world_size > 1:
            torch.distributed.all_reduce(mine, torch.distributed.ReduceOp.MAX)
        return mine.tolist()

    @property
    def what_is_kept(self) -> str:
        return f"The last good checkpoint is {self.last_good}" if self.last_good else "There is no checkpoint yet"

    def fail(self, what: str) -> None:
        step = self.trainer.state.global_step
        raise FloatingPointError(f"{what} not finite at step {step}. Try a lower --learning-rate. {self.what_is_kept}.")

    def check_weights(self) -> None:
        model: Any = self.trainer.model
        shards = map(local_shard, model.parameters())
        finite = torch.stack([shard.isfinite().all().to(self.trainer.args.device) for shard in shards]).all()
        if self._largest(~finite)[0]:
            self.fail("The weights are")

    def on_train_begin(self, *_: object, **parts: Any) -> None:
        loader = getattr(parts["train_dataloader"], "base_dataloader", parts["train_dataloader"])
        loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
        if loader.num_workers and (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
            loader.multiprocessing_context = _ShieldedSpawning()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        not_finite, self.signal = self._largest(~torch.stack(self.losses).isfinite().all(), self.signal_here)
        self.losses.clear()
        self.skipped = self.skipped + 1 if not_finite else 0
        if not_finite:  # float16's loss scaler skips such a step. Without one, it has changed the weights.
            accelerator = self.trainer.accelerator
            is_scaled = accelerator.scaler is not None or (
                self.trainer.is_deepspeed_enabled and accelerator.mixed_precision == "fp16"
            )
            if not is_scaled or self.skipped >= min(MAX_SKIPPED_STEPS, state.max_steps):
                self.fail("The loss is")
            self.check_weights()
        ends_epoch = control.should_training_stop or float(state.epoch or 0).is_integer()
        if not ends_epoch:  # Else the epoch's evaluation comes first, since a resumed run would miss it.
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.signal:
            self.stopping = control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.stopping:
            raise Interrupted(f"Stopped at step {state.global_step}, and saved {self.last_good}.", self.signal)
