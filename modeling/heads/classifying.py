"""What the classifiers of both models do around their own pooling and their last linear layer."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from ..checks import HostCopy, is_tracing, not_compiled
from ..fast.plan import Hints
from ..long_rows import Inputs, Repeated, Segments, is_sharded, read_rows, read_segments, segment_len_for
from ..outputs import LogitsOutput, SegmentedOutput, passed_on
from .losses import class_loss, classification_loss, one_per_row, only_where


def classify_tokens(
    model: PreTrainedModel, inputs: Inputs, labels: Tensor | None, num_items_in_batch: Tensor | int | None
) -> LogitsOutput:
    hints, is_token = Hints(), inputs.rows.is_token(model.config)
    targets = None if labels is None else HostCopy(only_where(is_token, labels), hints.transfer)
    base = read_rows(cast(PreTrainedModel, model.base_model), inputs, hints)
    logits = model.get_submodule("classifier")(base.last_hidden_state)
    loss = None if targets is None else class_loss(logits, targets, num_items_in_batch)
    return LogitsOutput(loss=loss, logits=logits, **passed_on(base))


def classify_rows(
    model: PreTrainedModel,
    read: Callable[[Inputs, Hints, bool], LogitsOutput],
    inputs: Inputs,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None,
    output_segments: bool,
) -> LogitsOutput:
    """Run a classifier on its input, or on each segment of a long one, whose logits are then pooled.

    Args:
        read: Gives the logits of one piece. Its last argument says whether that piece is a segment.
    """
    hints, segment_len = Hints(), segment_len_for(model, inputs.rows)
    targets = None if labels is None else HostCopy(one_per_row(labels), hints.transfer)
    if segment_len is None:
        output = read(inputs, hints, False)
    else:
        segments = _segments(model, inputs, segment_len, is_tracing())
        # A compiled model keeps its ended rows, since each batch size would need a graph.
        outputs, _ = read_segments(lambda one: read(one, Hints(), True), segments, not segments.one_shape)
        output = _pooled(outputs, segments, model.config, output_segments)
    if targets is None or output.logits is None:
        return output
    return type(output)(loss=classification_loss(output.logits, targets, model.config, num_items_in_batch), **output)


@not_compiled
def _segments(model: PreTrainedModel, inputs: Inputs, segment_len: int, one_shape: bool) -> Segments:
    if is_sharded(model):
        raise ValueError(
            "A sequence classifier cannot read an input longer than segment_len under FSDP or ZeRO 3: each process "
            "needs its own number of segments, and they would wait for each other without end. Use DDP or ZeRO 2."
        )
    if inputs.rows.resets is not None:
        raise ValueError("resets cannot be used with an input that is longer than the config's segment_len.")
    inputs = inputs._replace(use_cache=True, use_mems=None)
    return Segments(model, inputs, segment_len, Repeated.of(model.config), one_shape)


def pooling_of(config: PreTrainedConfig) -> str:
    is_regression = config.problem_type == "regression" or config.num_labels == 1
    return getattr(config, "segment_pooling", None) or ("mean" if is_regression else "max")


def pool_segments(logits: Tensor, lengths: Tensor, pooling: str) -> Tensor:
    """[B, N, classes] -> [B, classes]. `lengths` [B, N] is zero where a row has ended.

    With `max` a class gets its highest logit, so one sentence counts wherever it lies. `mean` is weighted by length.
    The last segment alone would not do, since the memory reaches only a few segments back.
    """
    if pooling == "max":
        return logits.masked_fill(lengths[..., None] == 0, -torch.inf).amax(dim=1)
    return (logits * (lengths / lengths.sum(dim=1, keepdim=True)).to(logits)[..., None]).sum(dim=1)


@not_compiled
def _pooled(
    outputs: list[list[Tensor]], segments: Segments, config: PreTrainedConfig, output_segments: bool
) -> SegmentedOutput:
    by_segment = torch.stack([parts[0] for parts in outputs], dim=1)
    lengths = segments.text_lengths.to(by_segment.device, copy=True)
    lengths[:, 0].clamp_(min=1)  # An empty text still has its first segment.
    logits = pool_segments(by_segment, lengths, pooling_of(config))
    hidden_states = tuple(segments.joined([parts[1:] for parts in outputs])) or None
    if not output_segments:
        return SegmentedOutput(logits=logits, hidden_states=hidden_states)
    # DataParallel joins its replicas' outputs, so their shape may depend only on the padded length.
    missing = len(range(0, segments.length - sum(Repeated.of(config)), segments.step)) - lengths.shape[1]
    by_segment, lengths = F.pad(by_segment, (0, 0, 0, missing)), F.pad(lengths, (0, missing))
    return SegmentedOutput(None, logits, None, hidden_states, segment_logits=by_segment, segment_lengths=lengths)
