"""XLNet's classification heads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.models.xlnet import modeling_xlnet as stock

from ..checks import HostCopy, check_tokens, is_tracing, padding_mask
from ..fast.dispatch import reading_only
from ..fast.layer_kinds import is_bare
from ..heads.arguments import head_of
from ..heads.long_documents import classify_in_segments
from ..heads.losses import class_loss, classification_loss, one_per_row, only_where
from ..heads.segments import classifies_in_segments, refuse_in_segments
from ..outputs import BaseOutput, LogitsOutput, passed_on
from .config import XLNetConfig
from .model import XLNetModel
from .pooling import XLNetSequenceSummary, keep_pooling_with_weights
from .pretrained import XLNetPreTrainedModel
from .reading import read_xlnet_rows


class XLNetForSequenceClassification(XLNetPreTrainedModel, stock.XLNetForSequenceClassification):
    """Classifies, or regresses on, a summary of the tokens.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = XLNetModel(config)
        self.sequence_summary = XLNetSequenceSummary(config)
        keep_pooling_with_weights(self)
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
        batch, length = check_tokens(input_ids, inputs_embeds, self.config)
        mask = padding_mask(attention_mask, input_mask, batch, length)
        targets = None if labels is None else HostCopy(one_per_row(labels))
        if classifies_in_segments(self, inputs_embeds if input_ids is None else input_ids):
            refuse_in_segments(perm_mask=perm_mask, target_mapping=target_mapping, resets=resets)
            refuse_in_segments(output_attentions=output_attentions or None)
            by_token = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
            mem_len = (self.config.mem_len or self.config.segment_len or 0) if mem_len is None else mem_len
            each = {"mem_len": mem_len, "output_hidden_states": output_hidden_states, "detach_mems": detach_mems}
            return classify_in_segments(
                self, by_token, mask, mems, 2, each, targets, num_items_in_batch, not is_tracing(), output_segments
            )
        text = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds
        switches = use_mems, output_attentions, output_hidden_states
        options = {"use_cache": use_cache, "mem_len": mem_len, "resets": resets, "detach_mems": detach_mems}
        read = partial(self.transformer, *text, *switches, **options)
        tokens = inputs_embeds if input_ids is None else input_ids
        summary, base = _summarise(self, read, tokens, mask, target_mapping is not None)
        logits = self.logits_proj(summary)
        loss = None if targets is None else classification_loss(logits, targets, self.config, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **passed_on(base))


class XLNetForMultipleChoice(XLNetPreTrainedModel, stock.XLNetForMultipleChoice):
    """Scores each choice by its summary. The inputs have an axis for the choices after the batch.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.transformer = XLNetModel(config)
        self.sequence_summary = XLNetSequenceSummary(config)
        keep_pooling_with_weights(self)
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

        def flat(tensor: Tensor | None, dims: int) -> Tensor | None:
            return tensor.flatten(0, 1) if tensor is not None and tensor.dim() > dims else tensor

        tokens, dims = (input_ids, 3) if inputs_embeds is None else (inputs_embeds, 4)
        if tokens is None or tokens.dim() != dims:
            raise ValueError(
                "Pass input_ids [batch, choices, length] or inputs_embeds [batch, choices, length, width]."
            )
        input_ids, attention_mask, input_mask = flat(input_ids, 2), flat(attention_mask, 2), flat(input_mask, 2)
        perm_mask, target_mapping, inputs_embeds = flat(perm_mask, 3), flat(target_mapping, 3), flat(inputs_embeds, 3)
        mask = padding_mask(attention_mask, input_mask, *check_tokens(input_ids, inputs_embeds, self.config))
        text = (
            input_ids,
            attention_mask,
            mems,
            perm_mask,
            target_mapping,
            flat(token_type_ids, 2),
            input_mask,
            inputs_embeds,
        )
        switches = use_mems, output_attentions, output_hidden_states
        read = partial(
            self.transformer, *text, *switches, use_cache=use_cache, mem_len=mem_len, detach_mems=detach_mems
        )
        targets = None if labels is None else HostCopy(one_per_row(labels))
        summary, base = _summarise(self, read, tokens.flatten(0, 1), mask, target_mapping is not None)
        logits = self.logits_proj(summary).view(tokens.shape[:2])
        loss = None if targets is None else class_loss(logits, targets, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **passed_on(base))


class XLNetForTokenClassification(XLNetPreTrainedModel, stock.XLNetForTokenClassification):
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
        text = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds
        switches = use_mems, output_attentions, output_hidden_states
        options = {"use_cache": use_cache, "mem_len": mem_len, "resets": resets, "detach_mems": detach_mems}
        is_token = padding_mask(attention_mask, input_mask, *check_tokens(input_ids, inputs_embeds, self.config))
        targets = None if labels is None else HostCopy(only_where(is_token, labels))
        base = read_xlnet_rows(self, (*text, *switches), options)
        logits = self.classifier(base.last_hidden_state)
        loss = None if targets is None else class_loss(logits, targets, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **passed_on(base))


def _summarise(
    model: XLNetForSequenceClassification | XLNetForMultipleChoice,
    read: Callable[..., BaseOutput],
    tokens: Tensor | None,
    mask: Tensor | None,
    has_targets: bool,
) -> tuple[Tensor, BaseOutput]:
    """The summary [B, C], and the output of the base model, which `read` calls."""
    assert tokens is not None
    summary: Any = model.sequence_summary
    # A user's own pooling takes only the states. PEFT's wrapper for a trained head passes everything on.
    if type(getattr(summary, "original_module", summary)).forward is not XLNetSequenceSummary.forward:
        base = read(return_dict=True)
        return summary(base.last_hidden_state), base
    mask = mask if model.config.summary_skips_padding and not has_targets else None
    pooled = None if has_targets else summary.position(tokens.new_ones(tokens.shape[:2]) if mask is None else mask)
    with reading_only(model.transformer, pooled if is_bare(summary) else None):
        base = read(return_dict=True)
    return summary(base.last_hidden_state, attention_mask=mask), base
