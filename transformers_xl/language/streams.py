"""Cutting a corpus into contiguous streams, and carrying each stream's memory from batch to batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedModel

from ..files.processes import from_all
from ..inference.scoring import left_to_right_inputs
from ..loading.models import family_of
from ..modeling.checks import IGNORE_INDEX
from ..modeling.memory import Memory
from ..modeling.memory.mems import contents_of, memory_of
from ..modeling.transfo_xl.heads import LARGE_VOCABULARY
from .corpus import Corpus
from .shuffling import Order, ShuffledCorpus, group_starts

DEFAULT_TGT_LEN = 128
SEGMENTS_IN_GROUP = 16
ORDER_DRAWS, EMPTYING_DRAWS = range(2)


@dataclass(frozen=True)
class Place:
    """Where a batch lies: which of all the streams are its rows, and how far along them it is."""

    rows: range
    all_rows: int
    step: int
    seed: tuple[int, int]
    """The run's seed and the epoch."""


class Objective(Protocol):
    """What a model is asked to predict in each batch."""

    def steps(self, tokens: int, all_rows: int) -> int:
        """How many batches each stream yields.

        Args:
            tokens: The length of the corpus.
            all_rows: The number of streams that it is cut into.
        """

    def batch(self, corpus: Corpus, place: Place) -> dict[str, Any]:
        """The model's inputs and labels.

        Args:
            corpus: The tokens.
            place: Which streams, and how far along them.
        """

    def for_evaluation(self) -> "Objective":
        """The same objective for held-out text."""


@dataclass(frozen=True)
class NextTokenObjective(Objective):
    """Predict every token from those before it.

    Args:
        tgt_len: Tokens in a segment.
        mem_len: Overrides the model's.
        model_type: `transfo-xl` or `xlnet`.
        reset_documents: Start each document afresh, so that none sees those before it.
        segments_per_step: Segments in a training batch. Gradients flow through the memory from each to those before
            it, and so reach any weights in `update_memory`. RAM grows with it.
    """

    tgt_len: int
    mem_len: int | None = None
    model_type: str = "transfo-xl"
    reset_documents: bool = False
    segments_per_step: int = 1

    def __post_init__(self) -> None:
        if self.reset_documents and self.model_type == "xlnet":
            raise ValueError("Only Transformer-XL can reset at the end of a document.")
        if self.tgt_len < 1 or (self.mem_len or 0) < 0:
            raise ValueError(f"tgt_len must be positive and mem_len not negative: got {self.tgt_len}, {self.mem_len}.")
        if self.segments_per_step < 1:
            raise ValueError(f"segments_per_step must be at least 1, not {self.segments_per_step}.")

    def steps(self, tokens: int, all_rows: int) -> int:
        return -(-(tokens // all_rows - 1) // (self.tgt_len * self.segments_per_step))

    def batch(self, corpus: Corpus, place: Place) -> dict[str, Any]:
        # As in the authors' code: equal rows, the remainder dropped, and a short last segment.
        row_len, step_len = len(corpus) // place.all_rows, self.tgt_len * self.segments_per_step
        first, stop = place.step * step_len, min((place.step + 1) * step_len + 1, row_len)
        spans = [slice(row * row_len + first, row * row_len + stop) for row in place.rows]
        window = np.stack([corpus[span] for span in spans])
        inputs = left_to_right_inputs(self.model_type, torch.from_numpy(window))
        inputs["mem_len"] = self.mem_len
        if self.segments_per_step > 1:  # One call reads them all, as DDP and FSDP need.
            inputs |= {"segment_len": self.tgt_len, "detach_mems": False}
        if self.reset_documents:
            starts = np.stack([corpus.starts_document(span) for span in spans])
            inputs["resets"] = torch.from_numpy(starts[:, :-1].copy())
            if corpus.has_rows_of_ids:  # Only an end token says that another document follows.
                unannounced = torch.from_numpy(starts[:, 1:] & (window[:, :-1] != corpus.end_token_id))
                inputs["shift_labels"] = inputs["shift_labels"].masked_fill(unannounced, IGNORE_INDEX)
        return {name: value for name, value in inputs.items() if value is not None}

    def for_evaluation(self) -> "NextTokenObjective":
        return replace(self, segments_per_step=1)


def trained_tgt_len(config: Any) -> int:
    """A model from the plain Trainer records its segment length only as `segment_len`."""
    return getattr(config, "tgt_len", None) or getattr(config, "segment_len", None) or DEFAULT_TGT_LEN


def stream_numbers(objective: Objective, rows: range) -> list[int]:
    """Which stream each row of a lane reads, however the batch is divided. With `bi_data`, odd ones run backwards."""
    return [*rows[::2], *rows[1::2]] if getattr(objective, "bi_data", False) else list(rows)


class Streams(Dataset[dict[str, Any]]):
    """The batches of `lanes` x `batch_size` contiguous streams.

    A lane is the rows of one batch. There is one for each process and accumulation step, and they take turns, so
    that accelerate's round-robin sharding gives a process the same lanes at every step. Any way of dividing the same
    number of streams yields the same examples.

    Args:
        corpus: The tokens.
        objective: `NextTokenObjective` or `PermutationObjective`.
        batch_size: Streams in a lane.
        lanes: Processes times accumulation steps.
        seed: For all that is drawn at random.
        shuffle: In each epoch, start the streams at other offsets, and read the documents in another order.
        empty_memory_rate: The chance that a stream's memory is emptied before a step, which teaches starting.
    """

    def __init__(
        self,
        corpus: Corpus,
        objective: Objective,
        batch_size: int,
        lanes: int = 1,
        seed: int = 0,
        *,
        shuffle: bool = False,
        empty_memory_rate: float = 0.0,
    ) -> None:
        if not 0 <= empty_memory_rate <= 1:
            raise ValueError(f"empty_memory_rate must lie between 0 and 1, not {empty_memory_rate}.")
        if batch_size < 1:
            raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
        corpus._check_unknown()
        self.corpus, self.objective, self.batch_size, self.lanes = corpus, objective, batch_size, lanes
        self.seed, self.empty_memory_rate = seed, empty_memory_rate
        self.steps = objective.steps(len(corpus), batch_size * lanes)
        if self.steps < 1:
            raise ValueError(
                f"{corpus.name} is too short: its {len(corpus)} tokens do not fill {batch_size * lanes} streams. "
                "Use more text, a smaller batch size or shorter segments."
            )
        self._group_starts = group_starts(corpus, self._group_len()) if shuffle else None
        self.set_epoch(0)

    def _group_len(self) -> int:
        """Short rows are often the lines of a running text, so they move in groups, unless resets keep them apart."""
        if getattr(self.objective, "reset_documents", False):
            return 1
        row_len = len(self.corpus) // (self.batch_size * self.lanes)
        return min(SEGMENTS_IN_GROUP * row_len // self.steps, row_len // 8)

    def set_epoch(self, epoch: int) -> None:
        """Change all that is drawn at random.

        Args:
            epoch: The number of passes so far.
        """
        self.epoch, starts = epoch, self._group_starts
        self._order = None if starts is None else Order(starts, len(self.corpus), self._random(ORDER_DRAWS))

    def _random(self, *purpose: int) -> np.random.Generator:
        """Draws depend on no earlier draw, so a resumed run, and any process, can make them again."""
        return np.random.default_rng(np.random.SeedSequence([self.seed, self.epoch], spawn_key=purpose))

    def __len__(self) -> int:
        return self.steps * self.lanes

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        step, lane = divmod(index, self.lanes)
        rows = range(lane * self.batch_size, (lane + 1) * self.batch_size)
        place = Place(rows, self.batch_size * self.lanes, step, (self.seed, self.epoch))
        corpus = self.corpus._for_one_batch()
        batch = self.objective.batch(ShuffledCorpus(corpus, self._order) if self._order else corpus, place)
        if self.empty_memory_rate:
            is_emptied = self._random(EMPTYING_DRAWS, step).random(place.all_rows) < self.empty_memory_rate
            batch["emptied_rows"] = np.flatnonzero(is_emptied[stream_numbers(self.objective, rows)]).tolist()
        return {**batch, "lane": lane, "restart": step == 0}

    def loader(self, **options: Any) -> DataLoader[dict[str, Any]]:
        """A loader to pass to `accelerator.prepare`. It leaves the global random state, and so dropout, alone.

        Args:
            options: For `DataLoader`, such as `num_workers`.
        """
        return DataLoader(self, batch_size=1, collate_fn=itemgetter(0), generator=torch.Generator(), **options)


class MemoryCarrier:
    """Runs a model on batches of `Streams`, each with the memory that its lane's previous batch left."""

    def __init__(self) -> None:
        self.mems: dict[int, Memory | None] = {}
        self._loaded: dict[int, Memory] = {}
        """The loaded lanes that this process has not run. Some belong to other processes."""

    def __call__(
        self, model: PreTrainedModel, batch: dict[str, Any], *, output_logits: bool | None = None, **arguments: object
    ) -> Any:
        """The model's output.

        Args:
            model: A language model, wrapped or not.
            batch: An item of `Streams`.
            output_logits: False spares an adaptive softmax most of its work. By default there are logits, unless such
                a softmax has more than 65,536 words. XLNet always has them.
            arguments: More for the model's `forward`. Only `detach_mems=False` lets gradients reach earlier batches.
        """
        inputs = dict(batch)
        lane, restart = inputs.pop("lane"), inputs.pop("restart")
        emptied_rows = inputs.pop("emptied_rows", [])
        if family_of(config := _config_of(model)) == "transfo-xl":
            is_cheap = not config.cutoffs or config.vocab_size <= LARGE_VOCABULARY
            inputs["output_logits"] = is_cheap if output_logits is None else output_logits
        if lane in self._loaded:  # accelerate loads a state onto the CPU.
            self.mems[lane] = self._loaded.pop(lane).to(inputs["input_ids"].device)
        mems = None if restart else self.mems.get(lane)
        if mems is not None and emptied_rows:
            mems = mems.reset_rows(emptied_rows)
        output = model(**inputs | arguments, mems=mems, return_dict=True)
        self.mems[lane] = output.mems if arguments.get("detach_mems") is False else _detached(output.mems)
        return output

    def state_dict(self) -> dict[str, Tensor]:
        """Each lane's memory [layers, M, B, C] and, if resets have hidden a part of it, its mask [B, M].

        Layers that differ in length are padded on the left, and their lengths are stored too.

        It holds the lanes of all processes, because `accelerator.save_state` writes only the first one's result. So
        every process must call it, as `save_state` does.
        """
        own = {name: tensor.cpu() for name, tensor in memory_tensors(self.mems).items()}
        lanes, states = zip(*from_all((list(self.mems), own)), strict=True)
        used = list(chain.from_iterable(lanes))
        if len(set(used)) < len(used):
            raise ValueError("Several processes use the same lane. Give `Streams` a lane for each process.")
        waiting = {lane: mems for lane, mems in self._loaded.items() if lane not in used}
        return memory_tensors(waiting) | {name: tensor for state in states for name, tensor in state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the memories.

        Args:
            state: What `state_dict` returned.
        """
        self.mems, self._loaded = {}, memories_in(state)


def _detached(mems: Sequence[Tensor] | None) -> Memory | None:
    """A step's graph is freed by its backward pass. A subclass may also have returned its `mems` as a list."""
    past = contents_of(mems)
    if isinstance(mems, Memory) and not any(states.requires_grad for states in past.states):
        return mems  # With its KV cache.
    return memory_of([states.detach() for states in past.states], past.mask, past.host_mask) if past.states else None


def _config_of(model: torch.nn.Module) -> Any:
    """That of the model inside any wrappers, such as `DistributedDataParallel`."""
    return next(module.config for module in model.modules() if isinstance(module, PreTrainedModel))


def memory_tensors(by_lane: Mapping[int, Memory | None]) -> dict[str, Tensor]:
    """The form in which memories are stored: see `MemoryCarrier.state_dict`."""
    tensors = {}
    for lane, mems in by_lane.items():
        if mems is not None:
            tensors[str(lane)] = pad_sequence(list(mems), batch_first=True, padding_side="left")
            if len(set(lengths := list(map(len, mems)))) > 1:
                tensors[f"{lane}.lengths"] = torch.tensor(lengths)
            if mems.attention_mask is not None:
                tensors[f"{lane}.attention_mask"] = mems.attention_mask.contiguous()
    return tensors


def memories_in(tensors: Mapping[str, Tensor]) -> dict[int, Memory]:
    """The inverse of `memory_tensors`, in the order of the lanes."""
    by_lane = {}
    for lane in sorted(map(int, filter(str.isdigit, tensors))):
        layers = list(tensors[str(lane)])
        if f"{lane}.lengths" in tensors:
            layers = [one[len(one) - kept :] for one, kept in zip(layers, tensors[f"{lane}.lengths"], strict=True)]
        by_lane[lane] = Memory(layers, tensors.get(f"{lane}.attention_mask"))
    return by_lane


def labels_of(batch: dict[str, Any]) -> Tensor:
    labels: Tensor = batch["shift_labels"] if "shift_labels" in batch else batch["labels"]
    return labels
