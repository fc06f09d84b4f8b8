"""XLNet's question-answering heads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import check_shape, padding_mask
from ..heads.arguments import head_of
from ..heads.losses import one_per_row, precise, span_loss
from ..layers import mark_used
from ..outputs import BeamSpanOutput, SpanOutput
from ..padding import last_token, take_positions
from ..processor import project
from ..tracing import size
from .config import XLNetConfig
from .model import XLNetModel
from .pretrained import XLNetPreTrainedModel

IMPOSSIBLE = -1e30
"""The logit of a position that cannot be part of an answer. It is finite, so that a row of them gives no NaN."""


def _restrict(logits: Tensor, allowed: Tensor | None) -> Tensor:
    logits = precise(logits)
    return logits if allowed is None else logits.masked_fill(~allowed.to(logits.device), IMPOSSIBLE)


class XLNetForQuestionAnsweringSimple(XLNetPreTrainedModel):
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
    ) -> SpanOutput:
        """Score each token as the start and as the end of the answer.

        Args:
            start_positions: [B] the first token of each answer. A position past the input is ignored.
            end_positions: [B] its last token.
        """
        text = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds
        switches = use_mems, output_attentions, output_hidden_states
        base = self.transformer(*text, *switches, return_dict=True, use_cache=use_cache, mem_len=mem_len)
        start_logits, end_logits = self.qa_outputs(base.last_hidden_state).permute(2, 0, 1).contiguous().unbind()
        loss = None
        if start_positions is not None and end_positions is not None:
            real = padding_mask(attention_mask, input_mask, *start_logits.shape)
            loss = span_loss(_restrict(start_logits, real), _restrict(end_logits, real), start_positions, end_positions)
        return SpanOutput(loss=loss, start_logits=start_logits, end_logits=end_logits, **base.extras())


class StartLogits(nn.Module):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.d_model, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        """[B, T, C] -> [B, T]"""
        logits: Tensor = self.dense(hidden)
        return logits[..., 0]


class EndLogits(nn.Module):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.dense_0 = nn.Linear(2 * config.d_model, config.d_model)
        self.LayerNorm = nn.LayerNorm(config.d_model, eps=config.layer_norm_eps)
        self.dense_1 = nn.Linear(config.d_model, 1)

    def forward(self, hidden: Tensor, start_states: Tensor) -> Tensor:
        """Score each token [B, T, C] as the end for each start [B, S, C]: [B, S, T]."""
        pairs = torch.cat(torch.broadcast_tensors(hidden[:, None], start_states[:, :, None]), dim=-1)
        logits: Tensor = self.dense_1(self.LayerNorm(project(self.dense_0, pairs).tanh()))
        return logits[..., 0]


class AnswerClass(nn.Module):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.dense_0 = nn.Linear(2 * config.d_model, config.d_model)
        self.dense_1 = nn.Linear(config.d_model, 1, bias=False)

    def forward(self, start_state: Tensor, cls_state: Tensor) -> Tensor:
        """The logit [B] of "there is no answer", from two states [B, C]."""
        logits: Tensor = self.dense_1(self.dense_0(torch.cat([start_state, cls_state], dim=-1)).tanh())
        return logits[..., 0]


class XLNetForQuestionAnswering(XLNetPreTrainedModel):
    """The authors' head: ends are scored given a start, found by beam search, and answerability is classified.

    Args:
        config: An `XLNetConfig`.
    """

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.start_n_top, self.end_n_top = config.start_n_top, config.end_n_top
        self.transformer = XLNetModel(config)
        self.start_logits = StartLogits(config)
        self.end_logits = EndLogits(config)
        self.answer_class = AnswerClass(config)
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
    ) -> BeamSpanOutput:
        """Return the loss if positions are given, and the beams unless that is for training.

        Args:
            start_positions: [B] the first token of each answer. A position past the input is ignored.
            end_positions: [B] its last token.
            is_impossible: [B], 1 if the question has no answer.
            cls_index: [B] the position of `<cls>`, by default the last real token.
            p_mask: [B, T], 1 at tokens that cannot be part of the answer. Padding never can.
        """
        text = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds
        switches = use_mems, output_attentions, output_hidden_states
        base = self.transformer(*text, *switches, return_dict=True, use_cache=use_cache, mem_len=mem_len)
        hidden = base.last_hidden_state
        batch, length = hidden.shape[0], size(hidden, 1)
        real = padding_mask(attention_mask, input_mask, batch, length)
        real = hidden.new_ones(batch, length, dtype=torch.bool) if real is None else real.to(hidden.device)
        allowed = real if p_mask is None else real & (check_shape("p_mask", p_mask, batch, length) == 0).to(real)
        cls_index = last_token(real) if cls_index is None else one_per_row(cls_index)
        cls_state = take_positions(hidden, cls_index[:, None])[:, 0]

        start_logits = _restrict(self.start_logits(hidden), allowed)
        expected_start = torch.einsum("bt,btc->bc", start_logits.softmax(dim=-1).to(hidden), hidden)
        loss = None
        if start_positions is not None and end_positions is not None:
            true_start = take_positions(hidden, one_per_row(start_positions).clamp(0, length - 1)[:, None])
            end_logits = _restrict(self.end_logits(hidden, true_start)[:, 0], allowed)
            loss = span_loss(start_logits, end_logits, start_positions, end_positions)
            if is_impossible is None:
                loss = mark_used(loss, *self.answer_class.parameters())
            else:
                start = expected_start if getattr(self.config, "soft_answer_start", False) else true_start[:, 0]
                no_answer = precise(self.answer_class(start, cls_state))
                truth = one_per_row(is_impossible).to(no_answer)
                loss = loss + F.binary_cross_entropy_with_logits(no_answer, truth).to(loss.device) / 2
            if self.training:
                return BeamSpanOutput(loss=loss, **base.extras())

        start_log_probs, starts = start_logits.log_softmax(dim=-1).topk(torch.sym_min(self.start_n_top, length))
        end_logits = _restrict(self.end_logits(hidden, take_positions(hidden, starts)), allowed[:, None])
        end_log_probs, ends = end_logits.log_softmax(dim=-1).topk(torch.sym_min(self.end_n_top, length))
        cls_logits = self.answer_class(expected_start, cls_state)
        beams = start_log_probs, starts, end_log_probs.flatten(1), ends.flatten(1)
        return BeamSpanOutput(loss, *beams, cls_logits, **base.extras())
