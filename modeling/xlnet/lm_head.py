"""XLNet's language-model head."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.models.xlnet import modeling_xlnet as stock

from ..checks import HostCopy, is_tracing, positions_to_predict, refuse_if
from ..fast.cpu_ops import all_outputs
from ..fast.plan import Hints
from ..heads.generation import MemoryGenerationMixin, keep_positions
from ..heads.losses import label_losses, mean_loss, only_where
from ..long_rows import Inputs, Rows, read_rows, segment_len_for
from ..outputs import LanguageModelOutput, head_of, passed_on
from .config import XLNetConfig
from .label_leaks import LEAK_MESSAGE, sees_labels
from .model import XLNetModel
from .pretrained import XLNetPreTrainedModel


class XLNetLMHeadModel(MemoryGenerationMixin, XLNetPreTrainedModel, stock.XLNetLMHeadModel):
    """XLNet as a permutation language model.

    It generates in one factorization order: the prompt's tokens see each other, and each new token sees what
    is before it.

    Args:
        config: An `XLNetConfig`.
    """

    _tied_weights_keys = {"lm_loss.weight": "transformer.word_embedding.weight"}
    accepts_loss_kwargs = True

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__(config)
        self.transformer = XLNetModel(config)
        self.lm_loss: Any = nn.Linear(config.d_model, config.vocab_size)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        is_replaced = self.training and "forward" in vars(self) and self.config.attn_type == "bi"
        if is_replaced and sys._getframe(1).f_code.co_name.endswith("forward"):
            raise ValueError(LEAK_MESSAGE)  # A trainer such as TRL's has replaced `forward` with its own causal loss.
        return cast(nn.Module, self.lm_loss)

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.lm_loss = new_embeddings

    def _next_token_inputs(self, tokens: Tensor) -> dict[str, Any]:
        after_input = torch.full((tokens.shape[0], 1), tokens.shape[1], device=tokens.device)
        return {"target_positions": after_input, "bi_data": False, "use_mems": True, "reuse_len": 0}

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
        logits_to_keep: int | Tensor = 0,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        target_positions: Tensor | None = None,
        input_q: Tensor | None = None,
        reuse_len: int | None = None,
        bi_data: bool | None = None,
        resets: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        detach_mems: bool = True,
        segment_len: int | None = None,
        hints: Hints | None = None,
    ) -> LanguageModelOutput:
        """Predict the targets, or without any, each position from its content stream.

        Args:
            labels: [B, P] the targets' tokens, unshifted, or -100. Labels that the model can see are refused.
            logits_to_keep: Return the logits of only this many last positions, or of the given ones.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
        """
        rows = Rows(input_ids, inputs_embeds, attention_mask, input_mask, token_type_ids, perm_mask, target_mapping)
        rows = rows._replace(resets=resets, target_positions=target_positions, input_q=input_q)
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems, use_mems)
        inputs, hints = inputs._replace(reuse_len=reuse_len, bi_data=bi_data), hints or Hints()
        if self.config.attn_type == "bi" and segment_len is None and (size := segment_len_for(self, rows)):
            raise ValueError(
                f"The input is longer than segment_len ({size}), which needs a causal language model, but attn_type is "
                '"bi". Set segment_len to None. To pretrain with memory, use MemoryTrainer with PermutationObjective.'
            )
        if type(self.transformer) is stock.XLNetModel and (target_positions is not None or input_q is not None):
            raise ValueError("The body is transformers' own XLNetModel, which would ignore these targets. Load ours.")
        predicted, leaks = None, None
        if labels is not None:
            is_token, positions = rows.is_token(self.config), None
            if target_mapping is not None or target_positions is not None:
                positions = positions_to_predict(target_mapping, target_positions, *rows.tokens(self.config).shape[:2])
            predicted = HostCopy(only_where(is_token if positions is None else positions >= 0, labels), hints.transfer)
            leak = sees_labels(self.config, rows, predicted.tensor, is_token, positions)
            leaks = None if leak is None else HostCopy(leak, hints.transfer)
        base = read_rows(self.transformer, inputs, hints, segment_len)
        hidden = keep_positions(base.last_hidden_state, logits_to_keep)
        logits = all_outputs(self.lm_loss, hidden)
        if predicted is None:
            has_no_order = self.config.attn_type == "bi" and perm_mask is None and target_positions is None
            if self.training and has_no_order and logits.requires_grad and not is_tracing():
                # The caller computes the loss, and we cannot tell a masked-LM loss from a causal one.
                warnings.warn(f"Unless your targets are masked out of the input, {LEAK_MESSAGE}", stacklevel=2)
            return LanguageModelOutput(logits=logits, **passed_on(base))
        losses = label_losses(logits, predicted)
        if leaks is not None:
            refuse_if(leaks, LEAK_MESSAGE)
        loss = mean_loss(losses, predicted.tensor, num_items_in_batch)
        return LanguageModelOutput(loss=loss, logits=logits, losses=losses, **passed_on(base))
