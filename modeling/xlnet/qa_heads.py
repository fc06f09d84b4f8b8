"""XLNet's question-answering heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.xlnet import modeling_xlnet as stock

from ..checks import IGNORE_INDEX, check_shape
from ..heads.losses import one_per_row, precise, span_loss
from ..layers import mark_used
from ..long_rows import Inputs, Rows, read_once
from ..outputs import head_of, passed_on
from ..padding import last_token, take_positions
from .config import XLNetConfig
from .head_record import XLNetTaskHead, with_trained_segment_ids
from .model import XLNetModel

IMPOSSIBLE = -1e30
"""The logit of a position that cannot be part of an answer. It is finite, so that a row of them gives no NaN."""


@dataclass
class BeamSpanOutput(stock.XLNetForQuestionAnsweringOutput):
    """The best starts [B, starts], and the best ends of each: end j of start i is at `i * end_n_top + j`."""

    def to_tuple(self) -> tuple[Any, ...]:
        """With a loss, transformers' tuple has no beams. They can still be read by name."""
        names = ("loss", "mems", "hidden_states", "attentions")
        return tuple(self[name] for name in self if self.loss is None or name in names)


def _restrict(logits: Tensor, allowed: Tensor | None) -> Tensor:
    logits = precise(logits)
    return logits if allowed is None else logits.masked_fill(~allowed.to(logits.device), IMPOSSIBLE)


def _with_labelled_padding(attention_mask: Tensor, starts: Tensor | None, ends: Tensor | None) -> Tensor:
    """The positions [B, T] that the loss chooses among: the real tokens, or all if a label points at padding.

    Many scripts label a window without the answer (0, 0), and with left padding that position may be a pad. The loss
    is then transformers' own, in which every pad also serves as a wrong choice.
    """
    if starts is None or ends is None:
        return attention_mask
    positions = torch.arange(attention_mask.shape[1], device=attention_mask.device)
    starts, ends = (labels.reshape(-1, 1).to(positions) for labels in (starts, ends))
    starts, ends = (labels.masked_fill((labels < 0) & (labels != IGNORE_INDEX), 0) for labels in (starts, ends))
    if starts.shape[0] != attention_mask.shape[0] or ends.shape != starts.shape:  # The loss reports a wrong shape.
        return attention_mask
    return attention_mask | (((positions == starts) | (positions == ends)) & ~attention_mask).any()


class XLNetForQuestionAnsweringSimple(XLNetTaskHead, stock.XLNetForQuestionAnsweringSimple):
    """Scores starts and ends independently, as BERT does.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.transformer = XLNetModel(config)
        self.qa_outputs = nn.Linear(config.d_model, 2)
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
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        use_mems: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        detach_mems: bool = True,
    ) -> stock.XLNetForQuestionAnsweringSimpleOutput:
        """Score each token as the start and as the end of the answer.

        Args:
            start_positions: [B] the first token of each answer. A position past the input is ignored.
            end_positions: [B] its last token.
        """
        rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
        rows, is_token = with_trained_segment_ids(self, rows), rows.is_token(self.config)
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems, use_mems)
        base = read_once(self.transformer, inputs)
        start_logits, end_logits = self.qa_outputs(base.last_hidden_state).permute(2, 0, 1).contiguous().unbind()
        loss = None
        if start_positions is not None and end_positions is not None:
            is_token = (
                is_token if is_token is None else _with_labelled_padding(is_token, start_positions, end_positions)
            )
            loss = span_loss(
                _restrict(start_logits, is_token), _restrict(end_logits, is_token), start_positions, end_positions
            )
        return stock.XLNetForQuestionAnsweringSimpleOutput(loss, start_logits, end_logits, **passed_on(base))


class XLNetForQuestionAnswering(XLNetTaskHead, stock.XLNetForQuestionAnswering):
    """The authors' head: ends are scored given a start, found by beam search, and answerability is classified.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.start_n_top, self.end_n_top = config.start_n_top, config.end_n_top
        self.transformer = XLNetModel(config)
        self.start_logits = stock.XLNetPoolerStartLogits(config)
        self.end_logits = stock.XLNetPoolerEndLogits(config)
        self.answer_class = stock.XLNetPoolerAnswerClass(config)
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
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        is_impossible: Tensor | None = None,
        cls_index: Tensor | None = None,
        p_mask: Tensor | None = None,
        use_mems: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        detach_mems: bool = True,
    ) -> BeamSpanOutput:
        """Return the loss if positions are given, and the beams unless that is for training.

        Args:
            start_positions: [B] the first token of each answer. A position past the input is ignored.
            end_positions: [B] its last token.
            is_impossible: [B], 1 if the question has no answer.
            cls_index: [B] the position of `<cls>`, by default the last real token.
            p_mask: [B, T], 1 at tokens that cannot be part of the answer. Padding never can.
        """
        rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
        rows, is_token = with_trained_segment_ids(self, rows), rows.is_token(self.config)
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems, use_mems)
        base = read_once(self.transformer, inputs)
        hidden = base.last_hidden_state
        batch, length = hidden.shape[:2]
        is_token = hidden.new_ones(batch, length, dtype=torch.bool) if is_token is None else is_token.to(hidden.device)
        candidates = _with_labelled_padding(is_token, start_positions, end_positions)
        allowed = (
            candidates
            if p_mask is None
            else candidates & (check_shape("p_mask", p_mask, batch, length) == 0).to(is_token)
        )
        cls_index = last_token(is_token) if cls_index is None else one_per_row(cls_index)
        cls_index = torch.where(cls_index < 0, cls_index + length, cls_index).to(hidden.device)

        start_logits = _restrict(self.start_logits(hidden), allowed)
        expected_start = torch.einsum("bt,btc->bc", start_logits.softmax(dim=-1).to(hidden), hidden)
        loss = None
        if start_positions is not None and end_positions is not None:
            true_start = take_positions(hidden, one_per_row(start_positions).clamp(0, length - 1)[:, None])
            end_logits = _restrict(self._end_logits(hidden, true_start)[:, 0], allowed)
            loss = span_loss(start_logits, end_logits, start_positions, end_positions)
            if is_impossible is None:
                loss = mark_used(loss, *self.answer_class.parameters())
            else:
                start = expected_start if getattr(self.config, "soft_answer_start", False) else true_start[:, 0]
                no_answer = precise(self.answer_class(hidden, start_states=start, cls_index=cls_index))
                truth = one_per_row(is_impossible).to(no_answer)
                loss = loss + F.binary_cross_entropy_with_logits(no_answer, truth).to(loss.device) / 2
            if self.training:
                return BeamSpanOutput(loss=loss, **passed_on(base))

        start_log_probs, starts = start_logits.log_softmax(dim=-1).topk(min(self.start_n_top, length))
        end_logits = _restrict(self._end_logits(hidden, take_positions(hidden, starts)), allowed[:, None])
        end_log_probs, ends = end_logits.log_softmax(dim=-1).topk(min(self.end_n_top, length))
        cls_logits = self.answer_class(hidden, start_states=expected_start, cls_index=cls_index)
        beams: list[Any] = [start_log_probs, starts, end_log_probs.flatten(1), ends.flatten(1), cls_logits]
        return BeamSpanOutput(loss, *beams, **passed_on(base))

    def _end_logits(self, hidden: Tensor, start_states: Tensor) -> Tensor:
        """Score each token [B, T, C] as the end for each start [B, S, C]: [B, S, T]."""
        tokens, starts = torch.broadcast_tensors(hidden[:, None], start_states[:, :, None])
        logits: Tensor = self.end_logits(tokens, start_states=starts)
        return logits
