"""XLNet's classification heads. `XLNetModel.forward` describes the arguments that they share."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..checks import check_tokens, padding_mask
from ..heads.long_documents import classify_in_segments, needs_segments
from ..heads.losses import classification_loss, label_losses, mean_loss, one_per_row, only_where
from ..outputs import BaseOutput, LogitsOutput, honours_return_dict
from .config import XLNetConfig
from .model import XLNetModel
from .pooling import SequenceSummary
from .pretrained import XLNetPreTrainedModel


class XLNetForSequenceClassification(XLNetPreTrainedModel):
    """Classifies, or regresses on, a summary of the real tokens."""

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = XLNetModel(config)
        self.sequence_summary = SequenceSummary(config)
        self.logits_proj = nn.Linear(config.d_model, self.num_labels)
        self.post_init()

    @honours_return_dict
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
        *,
        use_cache: bool | None = None,
        mem_len: int | None = None,
    ) -> LogitsOutput:
        batch, length = check_tokens(input_ids, inputs_embeds, self.config)
        if needs_segments(self.config, length):
            if perm_mask is not None or target_mapping is not None:
                raise ValueError("An input longer than segment_len cannot have a perm_mask or a target_mapping.")
            inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
            mask = padding_mask(attention_mask, input_mask, batch, length)
            mem_len = (self.config.mem_len or self.config.segment_len or 0) if mem_len is None else mem_len
            return classify_in_segments(self, inputs, mask, mems, labels, ending=2, mem_len=mem_len)
        summary, base = _summarise(
            self,
            input_ids,
            attention_mask,
            mems,
            perm_mask,
            target_mapping,
            token_type_ids,
            input_mask,
            inputs_embeds,
            use_mems,
            output_attentions,
            output_hidden_states,
            use_cache=use_cache,
            mem_len=mem_len,
        )
        logits = self.logits_proj(summary)
        loss = None if labels is None else classification_loss(logits, labels, self.config)
        return LogitsOutput(loss=loss, logits=logits, **base.extras())


class XLNetForMultipleChoice(XLNetPreTrainedModel):
    """Scores each choice by its summary. The inputs have an axis for the choices after the batch."""

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.transformer = XLNetModel(config)
        self.sequence_summary = SequenceSummary(config)
        self.logits_proj = nn.Linear(config.d_model, 1)
        self.post_init()

    @honours_return_dict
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
        *,
        use_cache: bool | None = None,
        mem_len: int | None = None,
    ) -> LogitsOutput:
        def flat(tensor: Tensor | None, dims: int) -> Tensor | None:
            return tensor.flatten(0, 1) if tensor is not None and tensor.dim() > dims else tensor

        tokens, dims = (input_ids, 3) if inputs_embeds is None else (inputs_embeds, 4)
        if tokens is None or tokens.dim() != dims:
            raise ValueError(
                "Pass input_ids [batch, choices, length] or inputs_embeds [batch, choices, length, width]."
            )
        summary, base = _summarise(
            self,
            flat(input_ids, 2),
            flat(attention_mask, 2),
            mems,
            flat(perm_mask, 3),
            flat(target_mapping, 3),
            flat(token_type_ids, 2),
            flat(input_mask, 2),
            flat(inputs_embeds, 3),
            use_mems,
            output_attentions,
            output_hidden_states,
            use_cache=use_cache,
            mem_len=mem_len,
        )
        logits = self.logits_proj(summary).view(tokens.shape[:2])
        loss = None if labels is None else mean_loss(label_losses(logits, one_per_row(labels)), labels)
        return LogitsOutput(loss=loss, logits=logits, **base.extras())


class XLNetForTokenClassification(XLNetPreTrainedModel):
    """Classifies each token."""

    accepts_loss_kwargs = True

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = XLNetModel(config)
        self.classifier = nn.Linear(config.d_model, self.num_labels)
        self.post_init()

    @honours_return_dict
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
        *,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> LogitsOutput:
        base = self.transformer(
            input_ids,
            attention_mask,
            mems,
            perm_mask,
            target_mapping,
            token_type_ids,
            input_mask,
            inputs_embeds,
            use_mems,
            output_attentions,
            output_hidden_states,
            return_dict=True,
            use_cache=use_cache,
            mem_len=mem_len,
        )
        logits, loss = self.classifier(base.last_hidden_state), None
        if labels is not None:
            labels = only_where(padding_mask(attention_mask, input_mask, *base.last_hidden_state.shape[:2]), labels)
            loss = mean_loss(label_losses(logits, labels), labels, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **base.extras())


def _summarise(
    model: XLNetForSequenceClassification | XLNetForMultipleChoice,
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    mems: Sequence[Tensor] | None,
    perm_mask: Tensor | None,
    target_mapping: Tensor | None,
    token_type_ids: Tensor | None,
    input_mask: Tensor | None,
    inputs_embeds: Tensor | None,
    *switches: bool | None,
    **options: int | None,
) -> tuple[Tensor, BaseOutput]:
    """The summary [B, C]. If it reads a single token, the base model is told which, and computes no other."""
    batch, length = check_tokens(input_ids, inputs_embeds, model.config)
    mask = padding_mask(attention_mask, input_mask, batch, length)
    pooled = None
    if target_mapping is None:
        tokens = inputs_embeds if input_ids is None else input_ids
        assert tokens is not None
        pooled = model.sequence_summary.position(tokens.new_ones(batch, length) if mask is None else mask)
    base = model.transformer(
        input_ids,
        mask,
        mems,
        perm_mask,
        target_mapping,
        token_type_ids,
        None,
        inputs_embeds,
        *switches,
        return_dict=True,
        _pooled=pooled,
        **options,
    )
    reads_all_tokens = pooled is None and target_mapping is None
    return model.sequence_summary(base.last_hidden_state, mask if reads_all_tokens else None), base
