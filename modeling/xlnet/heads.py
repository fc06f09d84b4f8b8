"""XLNet's classification heads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.models.xlnet import modeling_xlnet as stock

from ..checks import HostCopy, is_tracing
from ..fast.layer_kinds import is_bare
from ..fast.plan import Hints
from ..heads.classifying import classify_rows, classify_tokens
from ..heads.losses import class_loss, one_per_row
from ..long_rows import Inputs, Rows, read_once
from ..outputs import LogitsOutput, head_of, passed_on
from .config import XLNetConfig
from .head_record import XLNetTaskHead, keep_record_in_state_dict, pooled_tokens, with_trained_segment_ids
from .model import XLNetModel
from .pooling import XLNetSequenceSummary


class XLNetForSequenceClassification(XLNetTaskHead, stock.XLNetForSequenceClassification):
    """Classifies, or regresses on, a summary of the tokens.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = XLNetModel(config)
        self.sequence_summary = XLNetSequenceSummary(config)
        keep_record_in_state_dict(self)
        self.logits_proj = nn.Linear(config.d_model, self.num_labels)
        self.post_init()

    @head_of(XLNetModel.forward)
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        perm_mask: Tensor | None = None,
        target_mapping: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_mems: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        resets: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        detach_mems: bool = True,
        output_segments: bool = False,
    ) -> LogitsOutput:
        """Score each class, or predict each number.

        Args:
            labels: [B] classes, or [B, num_labels] numbers, as the config's `problem_type` says.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
            output_segments: Also return `segment_logits` and `segment_lengths`, if the input is read in segments.
        """
        rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
        rows = with_trained_segment_ids(self, rows._replace(resets=resets))
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems, use_mems)
        return classify_rows(self, partial(_logits, self), inputs, labels, num_items_in_batch, output_segments)


class XLNetForMultipleChoice(XLNetTaskHead, stock.XLNetForMultipleChoice):
    """Scores each choice by its summary. The inputs have an axis for the choices after the batch.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.transformer = XLNetModel(config)
        self.sequence_summary = XLNetSequenceSummary(config)
        keep_record_in_state_dict(self)
        self.logits_proj = nn.Linear(config.d_model, 1)
        self.post_init()

    @head_of(XLNetModel.forward)
    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        perm_mask: Tensor | None = None,
        target_mapping: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_mems: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        detach_mems: bool = True,
    ) -> LogitsOutput:
        """Score each choice. Each input has the axis of the choices after B.

        Args:
            labels: [B] the right choice.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
        """
        tokens, dims = (input_ids, 3) if inputs_embeds is None else (inputs_embeds, 4)
        if tokens is None or tokens.dim() != dims:
            raise ValueError(
                "Pass input_ids [batch, choices, length] or inputs_embeds [batch, choices, length, width]."
            )
        rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
        axes_without_choices = 2, 3, 2, 2, 2, 3, 3
        by_name = zip(rows._fields, rows, axes_without_choices, strict=False)
        flat = {name: one.flatten(0, 1) for name, one, axes in by_name if one is not None and one.dim() > axes}
        rows, hints = with_trained_segment_ids(self, rows._replace(**flat)), Hints()
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems, use_mems)
        targets = None if labels is None else HostCopy(one_per_row(labels), hints.transfer)
        output: Any = _logits(self, inputs, hints, is_segment=False)
        logits = output.logits.view(tokens.shape[:2])
        loss = None if targets is None else class_loss(logits, targets, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **passed_on(output))


class XLNetForTokenClassification(XLNetTaskHead, stock.XLNetForTokenClassification):
    """Classifies each token.

    Args:
        config: An `XLNetConfig`.
    """

    accepts_loss_kwargs = True

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = XLNetModel(config)
        self.classifier = nn.Linear(config.d_model, self.num_labels)
        self.post_init()

    @head_of(XLNetModel.forward)
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        perm_mask: Tensor | None = None,
        target_mapping: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_mems: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        resets: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        detach_mems: bool = True,
    ) -> LogitsOutput:
        """Score each class at each position.

        Args:
            labels: [B, T] classes, or -100. Padding is ignored.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
        """
        rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
        rows = with_trained_segment_ids(self, rows._replace(resets=resets))
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems, use_mems)
        return classify_tokens(self, inputs, labels, num_items_in_batch)


def _logits(
    model: XLNetForSequenceClassification | XLNetForMultipleChoice, inputs: Inputs, hints: Hints, is_segment: bool
) -> LogitsOutput:
    """Read one piece, and pool it. A segment's padding is our own, so it is never pooled."""
    summary: Any = model.sequence_summary
    rows, tokens, options = inputs.rows, inputs.rows.tokens(model.config), {}
    # A user's own pooling takes only the states. PEFT's wrapper for a trained head passes everything on.
    is_ours = type(getattr(summary, "original_module", summary)).forward is XLNetSequenceSummary.forward
    if is_ours and rows.target_mapping is None:
        mask = rows.is_token(model.config)
        options["attention_mask"] = mask = mask if is_segment else pooled_tokens(model, mask)
        if not is_tracing() and is_bare(summary):
            hints.read_positions = summary.position(tokens.new_ones(tokens.shape[:2]) if mask is None else mask)
    base = read_once(model.transformer, inputs, hints)
    return LogitsOutput(logits=model.logits_proj(summary(base.last_hidden_state, **options)), **passed_on(base))
