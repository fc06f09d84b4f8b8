"""How every head calls its base model: once, or for a long input in segments, with memory.

Each row is cut as if it were alone, wherever its padding lies.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.fsdp import is_fsdp_managed_module

from .checks import (
    HostCopy,
    check_resets,
    check_shape,
    check_targets,
    check_tokens,
    is_tracing,
    not_compiled,
    padding_mask,
    positions_to_predict,
)
from .fast.layer_kinds import is_bare
from .fast.plan import Hints
from .memory import Memory
from .outputs import BaseOutput, LogitsOutput
from .padding import padding_first
from .remote_code import is_shipped


class Repeated(NamedTuple):
    """How many of a row's first and last tokens, such as XLNet's `<sep>` `<cls>`, are in each of its segments."""

    opening: int = 0
    closing: int = 0

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Repeated":
        """For a sequence classifier."""
        return cls(*config.repeated_tokens or (0, 2)) if config.model_type == "xlnet" else cls()


class Rows(NamedTuple):
    """The base model's arguments that have entries for the positions, and so are cut into segments."""

    input_ids: Tensor | None
    inputs_embeds: Tensor | None
    attention_mask: Tensor | None
    input_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    perm_mask: Tensor | None = None
    target_mapping: Tensor | None = None
    resets: Tensor | None = None
    target_positions: Tensor | None = None
    input_q: Tensor | None = None

    def tokens(self, config: PreTrainedConfig) -> Tensor:
        """Whichever of `input_ids` and `inputs_embeds` was given, after its check."""
        check_tokens(self.input_ids, self.inputs_embeds, config)
        return cast(Tensor, self.inputs_embeds if self.input_ids is None else self.input_ids)

    def is_token(self, config: PreTrainedConfig) -> Tensor | None:
        """[B, T] false at padding."""
        return padding_mask(self.attention_mask, self.input_mask, *self.tokens(config).shape[:2])


class Inputs(NamedTuple):
    """All that a head passes on to its base model. An argument that is None is left out."""

    rows: Rows
    mems: Sequence[Tensor] | None
    output_attentions: bool | None
    output_hidden_states: bool | None
    use_cache: bool | None
    mem_len: int | None
    detach_mems: bool
    use_mems: bool | None = None
    reuse_len: int | None = None
    bi_data: bool | None = None
    head_mask: Tensor | None = None
    clamp_len: int | None = None
    same_length: bool | None = None

    def keywords(self) -> dict[str, Any]:
        """The arguments that follow `input_ids`."""
        named = [*zip(Rows._fields[1:], self.rows[1:], strict=True), *zip(Inputs._fields[1:], self[1:], strict=True)]
        return {name: value for name, value in named if value is not None}


@cache
def takes(forward: Callable[..., object], name: str) -> bool:
    """A user's subclass may have written out its arguments."""
    parameters = inspect.signature(forward).parameters
    return name in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def read_once(body: PreTrainedModel, inputs: Inputs, hints: Hints | None = None) -> BaseOutput:
    """One call of the base model on one piece. That model may also be transformers' own or a user's subclass."""
    keywords, forward = inputs.keywords(), type(body).forward
    if getattr(body.config, "segment_len", None) and (is_shipped(forward) or takes(forward, "segment_len")):
        keywords["segment_len"] = -1
    if hints is not None and not is_tracing() and takes(forward, "hints"):
        if not (is_shipped(forward) and is_bare(body)):  # Somebody else may read the other positions.
            hints.read_positions = None
        keywords["hints"] = hints
    output: BaseOutput = body(inputs.rows.input_ids, **keywords, return_dict=True)
    return output


def read_rows(body: PreTrainedModel, inputs: Inputs, hints: Hints, segment_len: int | None = None) -> BaseOutput:
    """A head's states at every position, from one call or from one for each segment. Those are zero at padding."""
    segment_len = segment_len_for(body, inputs.rows, segment_len)
    if segment_len is None:
        return read_once(body, inputs, hints)
    return read_whole(lambda one: read_once(body, one), Segments(body, inputs, segment_len, Repeated(), is_tracing()))


def read_own_rows(
    body: PreTrainedModel, forward: Callable[..., BaseOutput], inputs: Inputs, segment_len: int
) -> BaseOutput:
    """The same for a base model that is called without a head. It cuts a text as its sequence classifier does."""
    repeated = Repeated.of(body.config) if body.config.attn_type == "bi" else Repeated()
    segments = Segments(body, inputs, segment_len, repeated, is_tracing())
    return read_whole(
        lambda one: forward(body, one.rows.input_ids, **one.keywords(), segment_len=-1, return_dict=True), segments
    )


def read_whole(read: Callable[[Inputs], BaseOutput], segments: "Segments") -> BaseOutput:
    outputs, mems = read_segments(read, segments)
    last, *hidden_states = segments.joined(outputs)
    return BaseOutput(last, mems, tuple(hidden_states) or None)


def evaluation_lengths(config: PreTrainedConfig) -> dict[str, Any]:
    """Arguments for a language model's `forward` that make it read as `evaluate` does, as far as the config says."""
    tested = getattr(config, "evaluation", None) or {}
    names = ("mem_len",) if hasattr(config, "bi_data") else ("mem_len", "clamp_len", "same_length")
    lengths = {name: tested[name] for name in names if name in tested}
    recorded = tested.get("tgt_len") or getattr(config, "tgt_len", None), getattr(config, "segment_len", None)
    return lengths | ({"segment_len": min(filter(None, recorded))} if any(recorded) else {})


def segment_len_for(model: PreTrainedModel, rows: Rows, segment_len: int | None = None) -> int | None:
    """The length of the segments, or None for one piece. `segment_len` overrides the config's, and -1 is one piece."""
    segment_len = getattr(model.config, "segment_len", None) if segment_len is None else segment_len
    if segment_len is None or segment_len == -1:
        return None
    if segment_len < 1:
        raise ValueError(f"segment_len must be positive, or -1 to read the input in one piece, not {segment_len}.")
    tokens = rows.tokens(model.config)
    is_distributed = distributed.is_available() and distributed.is_initialized()
    length = _longest_in_any_process(model, tokens.shape[1], tokens.device) if is_distributed else tokens.shape[1]
    return segment_len if length > segment_len else None


@not_compiled
def is_sharded(model: nn.Module) -> bool:
    """Whether several processes share out the weights, under FSDP or ZeRO 3."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    is_under_zero_3 = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return is_under_zero_3 or any(map(is_fsdp_managed_module, model.modules()))


@not_compiled
def _longest_in_any_process(model: nn.Module, length: int, device: torch.device) -> int:
    """Processes that share out the weights must call each layer equally often, or they wait for each other forever."""
    if not is_sharded(model):
        return length
    longest = torch.tensor(length, device=device)
    distributed.all_reduce(longest, distributed.ReduceOp.MAX)
    return int(longest)


class Segments:
    """A batch of long rows [B, L], as N segments of S slots. A segment that is not full has its padding on the right.

    Args:
        one_shape: Fill up the last segment, which suits a compiled model.
    """

    @not_compiled
    def __init__(self, body: PreTrainedModel, inputs: Inputs, segment_len: int, repeated: Repeated, one_shape: bool):
        if segment_len <= (repeated_len := sum(repeated)):
            raise ValueError(f"segment_len must leave room for text beside {repeated_len} special tokens.")
        if body.config.output_attentions if inputs.output_attentions is None else inputs.output_attentions:
            raise ValueError(
                "output_attentions needs an input that is read in one piece, but this one is read in segments of "
                f"{segment_len}. Pass segment_len=-1 to a base or language model, or leave the config's unset."
            )
        if repeated_len:
            for name in inputs.keywords().keys() & {"perm_mask", "target_mapping", "target_positions", "input_q"}:
                raise ValueError(f"{name} cannot be used with an input that is longer than the config's segment_len.")
            if inputs.mem_len is None:  # XLNet's None would keep the whole document.
                inputs = inputs._replace(mem_len=body.config.mem_len or segment_len)
        rows, tokens, mask = inputs.rows, inputs.rows.tokens(body.config), inputs.rows.is_token(body.config)
        (batch, length), device = tokens.shape[:2], tokens.device
        mask = tokens.new_ones(batch, length, dtype=torch.bool) if mask is None else mask.to(device)
        for name in ("token_type_ids", "input_q"):
            if getattr(rows, name) is not None:
                check_shape(name, getattr(rows, name), batch, length)
        resets = None if rows.resets is None else _on_tokens(check_resets(rows.resets, tokens), mask)
        self.rows = rows._replace(resets=resets, perm_mask=_checked_perm_mask(rows.perm_mask, mask))
        self.inputs, self.length, self.one_shape, self.step = inputs, length, one_shape, segment_len - repeated_len

        lengths = mask.sum(dim=1, keepdim=True)
        text_len = (lengths - repeated_len).clamp(min=0)
        longest = _longest_in_any_process(body, max(1, int(text_len.max())), device)
        starts, slots = torch.arange(0, longest, self.step, device=device), torch.arange(segment_len, device=device)
        last_text_len = longest - (len(starts) - 1) * self.step
        self.last_len = segment_len if one_shape else min(last_text_len + repeated_len, length)
        self.text_lengths = (text_len - starts).clamp(0, self.step)
        """[B, N] each segment's tokens, without the repeated ones. It is 0 where a row has ended."""
        own_len, has_text = self.text_lengths[..., None], (self.text_lengths > 0) | (starts == 0)
        in_text = starts[:, None] * (slots >= repeated.opening) + slots
        places = torch.where(slots < repeated.opening + own_len, in_text, text_len[..., None] + slots - own_len)
        self.is_token = (places < lengths[..., None]) & has_text[..., None]
        # [B, N, S] where each slot lies in the given rows. Padding repeats the last token.
        self.positions = padding_first(~mask).gather(1, places.flatten(1).minimum((lengths - 1).clamp(min=0)))
        self.positions = self.positions.view(places.shape)

        self.targets = None
        if rows.target_mapping is not None or rows.target_positions is not None:
            targets = positions_to_predict(rows.target_mapping, rows.target_positions, batch, length).to(device)
            check_targets(HostCopy(targets), length, is_from_mapping=rows.target_mapping is not None)
            self.targets = F.pad(mask.cumsum(dim=1), (1, 0)).gather(1, targets.clamp(min=0))
            # A target after a row's end belongs to the row's last segment.
            self.target_segments = (self.targets.minimum((lengths - 1).clamp(min=0)) // self.step).where(
                targets >= 0, -1
            )
        self.target_order: list[Tensor] = []

    @not_compiled
    def inputs_of(self, index: int, batch_rows: Tensor, mems: Sequence[Tensor] | None) -> Inputs:
        """Those of one segment, for these rows of the batch."""
        rows, is_last = self.rows, index == self.positions.shape[1] - 1
        width = self.last_len if is_last else None
        positions, is_token = self.positions[batch_rows, index, :width], self.is_token[batch_rows, index, :width]
        cut = {
            name: getattr(rows, name)[batch_rows[:, None], positions]
            for name in ("input_ids", "inputs_embeds", "token_type_ids", "input_q", "resets")
            if getattr(rows, name) is not None
        }
        if rows.resets is not None:
            cut["resets"] &= is_token
        if rows.perm_mask is not None:
            is_hidden = rows.perm_mask[batch_rows[:, None, None], positions[:, :, None], positions[:, None]]
            cut["perm_mask"] = is_hidden & is_token[:, :, None]
        if self.targets is not None:
            is_here = self.target_segments == index
            order = padding_first(~is_here)[:, : max(1, int(is_here.sum(dim=1).max()))]
            is_used = is_here.gather(1, order)
            cut["target_positions"] = (self.targets.gather(1, order) - index * self.step).where(is_used, -1)
            self.target_order.append(order.where(is_used, self.targets.shape[1]))
        inputs = self.inputs._replace(rows=Rows(None, None, is_token.long())._replace(**cut), mems=mems)
        return inputs if is_last else inputs._replace(use_cache=True, use_mems=None)

    @not_compiled
    def joined(self, outputs: list[list[Tensor]]) -> list[Tensor]:
        """Each segment's last states and then its hidden states [B, S, C], put at their places in the given rows."""
        by_position = self.positions.where(self.is_token, self.length).unbind(1), self.length
        by_target = by_position if self.targets is None else (self.target_order, self.targets.shape[1])
        results = []
        for index, parts in enumerate(zip(*outputs, strict=True)):
            # XLNet's output is its query stream, and its hidden states alternate between the two streams.
            places, length = by_position if index % 2 else by_target
            whole = parts[0].new_zeros(len(parts[0]), length + 1, parts[0].shape[2])  # The last slot takes the padding.
            rows = torch.arange(len(whole), device=whole.device)[:, None]
            for part, own_places in zip(parts, places, strict=True):  # Repeated tokens get the last segment's states.
                whole[rows, own_places[:, : part.shape[1]].to(whole.device)] = part
            results.append(whole[:, :length].contiguous())
        return results


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]  # So one graph serves all lengths.
def read_segments(
    read: Callable[[Inputs], BaseOutput | LogitsOutput], segments: Segments, drops_ended_rows: bool = False
) -> tuple[list[list[Tensor]], Memory | None]:
    """Each segment's first output and then its hidden states, and the last `mems`. A row that was dropped has zeros."""
    batch, count = segments.text_lengths.shape
    rows, mems, outputs = torch.arange(batch, device=segments.positions.device), segments.inputs.mems, []
    for index in range(count):
        if index and drops_ended_rows and not (has_text := segments.text_lengths[rows, index] > 0).all():
            rows, mems = rows[has_text], mems.select_rows(has_text) if isinstance(mems, Memory) else None
        output = read(segments.inputs_of(index, rows, mems))
        parts, mems = [output[0], *(output.hidden_states or ())], output.mems
        if len(rows) < batch:
            parts = [part.new_zeros(batch, *part.shape[1:]).index_copy(0, rows.to(part.device), part) for part in parts]
        outputs.append(parts)
    return outputs, output.mems


def _on_tokens(resets: Tensor, mask: Tensor) -> Tensor:
    """Move each reset that lies on padding to the next token."""
    seen = (resets.cumsum(dim=1) * mask).cummax(dim=1).values
    return seen > F.pad(seen[:, :-1], (1, 0))


def _checked_perm_mask(perm_mask: Tensor | None, mask: Tensor) -> Tensor | None:
    if perm_mask is None:
        return None
    batch, length = mask.shape
    check_shape("perm_mask", perm_mask, 1 if len(perm_mask) == 1 else batch, length, length)
    perm_mask = perm_mask.to(mask.device, torch.bool)
    if (perm_mask.tril(-1) & mask[:, :, None] & mask[:, None]).any():
        raise ValueError(
            "This perm_mask hides earlier tokens, but the input is longer than segment_len, and the memory of earlier "
            "segments cannot be hidden. Only a left-to-right order can be read in segments."
        )
    return perm_mask.expand(batch, -1, -1)
