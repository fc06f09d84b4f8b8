"""A Trainer that carries `mems` from step to step."""

import inspect
import time
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..loading.models import family_of
from ..modeling.checks import IGNORE_INDEX
from ..modeling.memory import Memory
from ..training.settings import use_one_gpu
from ..training.supported import WITH_MEMORY
from ..training.trainer import BaseTrainer
from .corpus import Corpus
from .perplexity import loss_metrics, stream_loss
from .streams import (
    MemoryCarrier,
    NextTokenObjective,
    Objective,
    Streams,
    labels_of,
    memories_in,
    memory_tensors,
    stream_numbers,
    trained_tgt_len,
)

MEMORY_FILES = "memory_*.safetensors"
UNUSED_ARGUMENTS = {
    "data_collator": "the objective builds the batches",
    "compute_loss_func": "the loss is the model's own. For another loss, override compute_loss",
    "compute_metrics": "evaluation keeps no logits, and reports loss, perplexity and bits per token",
    "preprocess_logits_for_metrics": "evaluation keeps no logits",
}


class MemoryTrainer(BaseTrainer):
    """Trains a language model on contiguous streams. `train_dataset` and `eval_dataset` are each a `Corpus`.

    Every process and accumulation step has its own streams and memory, which is reset when the streams start again.
    Checkpoints hold the memory. Evaluation has a separate one.

    Args:
        objective: `NextTokenObjective`, by default at the config's `tgt_len`, or `PermutationObjective`.
        eval_objective: For instance one with a longer memory. By default the same as in training.
        shuffle: In each epoch, start the streams at other offsets, and read the documents in another order.
        empty_memory_rate: The chance that a stream's memory is emptied before a step, which teaches starting.
    """

    unsupported = WITH_MEMORY

    def __init__(
        self,
        *args: Any,
        objective: Objective | None = None,
        eval_objective: Objective | None = None,
        shuffle: bool = False,
        empty_memory_rate: float = 0.0,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(Trainer.__init__).bind(self, *args, **kwargs).arguments
        for name, reason in UNUSED_ARGUMENTS.items():
            if given.get(name) is not None:
                raise ValueError(f"MemoryTrainer does not support {name}: {reason}.")
        super().__init__(*args, **kwargs)
        use_one_gpu(self.args)
        self._train_batch_size = self.args.train_batch_size
        if self.accelerator.split_batches or self.accelerator.dispatch_batches:
            raise ValueError("MemoryTrainer supports neither split_batches nor dispatch_batches: lanes stay whole.")
        if self.args.world_size > 1 and not self.args.average_tokens_across_devices:
            raise ValueError("MemoryTrainer always averages over all processes: set average_tokens_across_devices.")
        if self.args.include_num_input_tokens_seen == "non_padding":  # The pad token is a real token in a stream.
            self.args.include_num_input_tokens_seen = "all"
        config = cast(Any, self.model).config
        self.objective: Objective = objective or NextTokenObjective(
            trained_tgt_len(config), model_type=family_of(config)
        )
        self.eval_objective = eval_objective or self.objective.for_evaluation()
        self.carrier = MemoryCarrier()
        self.shuffle, self.empty_memory_rate = shuffle, empty_memory_rate
        self._tokens_read, self._reading_since = 0, time.perf_counter()

    def get_train_dataloader(self) -> Any:
        args = self.args
        lanes = args.world_size * args.gradient_accumulation_steps
        seed = args.seed if args.data_seed is None else args.data_seed
        variety: dict[str, Any] = {"shuffle": self.shuffle, "empty_memory_rate": self.empty_memory_rate}
        streams = Streams(_corpus(self.train_dataset), self.objective, self._train_batch_size, lanes, seed, **variety)
        pinned = args.dataloader_pin_memory and args.device.type == "cuda"
        names = ("num_workers", "prefetch_factor", "multiprocessing_context")
        options = {name: getattr(args, f"dataloader_{name}", None) for name in names}
        return self.accelerator.prepare(streams.loader(**options, pin_memory=pinned))

    def get_eval_dataloader(self, eval_dataset: object = None) -> Any:
        corpora: Any = self.eval_dataset
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = corpora if eval_dataset is None else corpora[eval_dataset]
        return Streams(_corpus(eval_dataset), self.eval_objective, self.args.eval_batch_size, self.args.world_size)

    def predict(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported: the logits of a whole corpus would not fit into RAM."""
        raise NotImplementedError(
            'MemoryTrainer has no predictions. For test metrics, call evaluate(corpus, metric_key_prefix="test"). '
            "For each token's log-probability, use transformers_xl.score."
        )

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        started = time.perf_counter()
        with self.accelerator.autocast():
            metrics = stream_loss(self.model, dataloader, progress=not self.args.disable_tqdm)
        self._reading_since += time.perf_counter() - started
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(np.empty(0), None, named, len(dataloader) * dataloader.batch_size)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The labels of all lanes, so that the loss is their mean however they are divided."""
        count = sum((labels_of(batch) != IGNORE_INDEX).sum().to(device) for batch in batch_samples)
        return self.accelerator.reduce(count, "sum") if batch_samples else None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        output = self.carrier(
            model, inputs, output_logits=None if return_outputs else False, num_items_in_batch=num_items_in_batch
        )
        self._tokens_read += inputs["input_ids"].numel() * self.args.world_size
        loss = output.loss * self.args.world_size  # The processes' gradients get averaged, but are parts of one mean.
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            now = time.perf_counter()
            logs |= loss_metrics(logs["loss"]) | {"tokens_per_second": self._tokens_read / (now - self._reading_since)}
            self._tokens_read, self._reading_since = 0, now
        super().log(logs, *args, **kwargs)

    def _layout(self) -> dict[str, str]:
        """What must be the same for a step number to mean the same place in the data."""
        args, corpus = self.args, _corpus(self.train_dataset)
        rows = self._train_batch_size * args.world_size * args.gradient_accumulation_steps
        return {
            "number of streams": str(rows),
            "corpus length": str(len(corpus)),
            "number of steps per epoch": str(self.objective.steps(len(corpus), rows)),
            "shuffle setting": str(self.shuffle),
        }

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        path = Path(output_dir, MEMORY_FILES.replace("*", str(self.args.process_index)))
        save_file(memory_tensors(self.carrier.mems), path, self._layout())

    def _resume_own_state(self, checkpoint: Path | None) -> None:
        self._tokens_read, self._reading_since = 0, time.perf_counter()
        args = self.args
        saved: dict[str, Tensor] = {}
        if checkpoint and not args.ignore_data_skip:
            for path in checkpoint.glob(MEMORY_FILES):
                self._check_layout(path)
                saved |= load_file(path)
            if not any(checkpoint.glob(MEMORY_FILES)):
                raise ValueError(f"{checkpoint} holds no memory. Pass --ignore-data-skip to start the streams again.")
        lanes = args.world_size * args.gradient_accumulation_steps
        own = _in_lanes(
            saved, self.objective, self._train_batch_size, lanes, range(args.process_index, lanes, args.world_size)
        )
        self.carrier.load_state_dict(own)

    def _check_layout(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            saved = {"shuffle setting": "False"} | file.metadata()  # Earlier releases had no such setting.
        for name, value in self._layout().items():
            if saved[name] != value:
                raise ValueError(
                    f"{path.parent} was saved with the {name} {saved[name]}, and this run has {value}. Use the same "
                    "data and settings, or --ignore-data-skip to start the streams again."
                )


def _in_lanes(
    saved: dict[str, Tensor], objective: Objective, batch_size: int, lanes: int, own: range
) -> dict[str, Tensor]:
    """The `own` lanes of `MemoryCarrier` states that may have divided the same streams among other lanes."""
    memories = memories_in(saved)
    sizes = [saved[str(lane)].shape[2] for lane in memories]
    if memories and sum(sizes) != batch_size * lanes:
        raise ValueError("The checkpoint lacks the memory of some streams. Copy every node's memory files into it.")
    if len(memories) in (0, lanes):  # Joining would pad some of them, which changes the rounding.
        return memory_tensors({lane: memories.get(lane) for lane in own})

    def streams_of(lane: int, size: int) -> list[int]:
        return stream_numbers(objective, range(lane * size, (lane + 1) * size))

    joined = Memory.cat(memories.values())
    rows = np.argsort([stream for lane, size in enumerate(sizes) for stream in streams_of(lane, size)])
    return memory_tensors({lane: joined.select_rows(rows[streams_of(lane, batch_size)].tolist()) for lane in own})


def _corpus(dataset: object) -> Corpus:
    if not isinstance(dataset, Corpus):
        raise TypeError(f"MemoryTrainer needs a Corpus, not {type(dataset).__name__}. See Corpus.from_file.")
    return dataset
