"""XLNet's language-model head."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.models.xlnet import modeling_xlnet as stock

from ..checks import HostCopy, check_tokens, is_tracing, padding_mask
from ..fast.fast_modules import with_fast_ops
from ..heads.arguments import head_of
from ..heads.generation import MemoryGenerationMixin, keep_positions
from ..heads.losses import label_losses, mean_loss, only_where
from ..outputs import LanguageModelOutput, passed_on
from .config import XLNetConfig
from .label_leaks import LEAK_MESSAGE, content_stream_leaks, query_stream_leaks, refuse_leak
from .model import XLNetModel
from .pretrained import XLNetPreTrainedModel
from .reading import read_xlnet_rows
from .targets import positions_to_predict


class XLNetLMHeadModel(MemoryGenerationMixin, XLNetPreTrainedModel, stock.XLNetLMHeadModel):  # type: ignore[misc]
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
    ) -> LanguageModelOutput:
        """Predict the targets, or without any, each position from its content stream.

        Args:
            labels: [B, P] the targets' tokens, unshifted, or -100. Labels that the model can see are refused.
            logits_to_keep: Return the logits of only this many last positions, or of the given ones.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
            segment_len: Overrides the config for this call. -1 reads the input in one piece.
        """
        text = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds
        switches = use_mems, output_attentions, output_hidden_states
        targets = {"target_positions": target_positions, "input_q": input_q}
        options = {"use_cache": use_cache, "mem_len": mem_len, "reuse_len": reuse_len, "bi_data": bi_data}
        recurrence = {"resets": resets, "detach_mems": detach_mems}
        if type(self.transformer) is stock.XLNetModel and (target_positions is not None or input_q is not None):
            raise ValueError("The body is transformers' own XLNetModel, which would ignore these targets. Load ours.")
        predicted, leaks = None, None
        if labels is not None:
            batch, length = check_tokens(input_ids, inputs_embeds, self.config)
            is_token, positions = padding_mask(attention_mask, input_mask, batch, length), None
            if target_mapping is not None or target_positions is not None:
                positions = positions_to_predict(target_mapping, target_positions, batch, length)
            predicted = HostCopy(only_where(is_token if positions is None else positions >= 0, labels))
            leaks = self._leaks(input_ids, predicted.tensor, is_token, perm_mask, positions, input_q is not None)
        base = read_xlnet_rows(self, (*text, *switches), {**targets, **options, **recurrence}, segment_len)
        hidden = keep_positions(base.last_hidden_state, logits_to_keep)
        logits = with_fast_ops(self.lm_loss, hidden)(hidden)
        if predicted is None:
            has_no_order = self.config.attn_type == "bi" and perm_mask is None and target_positions is None
            if self.training and has_no_order and logits.requires_grad and not is_tracing():
                # The caller computes the loss, and we cannot tell a masked-LM loss from a causal one.
                warnings.warn(f"Unless your targets are masked out of the input, {LEAK_MESSAGE}", stacklevel=2)
            return LanguageModelOutput(logits=logits, **passed_on(base))
        losses = label_losses(logits, predicted)
        if leaks is not None:
            refuse_leak(leaks)
        loss = mean_loss(losses, predicted.tensor, num_items_in_batch)
        return LanguageModelOutput(loss=loss, logits=logits, losses=losses, **passed_on(base))

    def _leaks(
        self,
        input_ids: Tensor | None,
        labels: Tensor,
        attention_mask: Tensor | None,
        perm_mask: Tensor | None,
        targets: Tensor | None,
        queries_everywhere: bool,
    ) -> HostCopy | None:
        """Whether the model can see its labels. A wrong shape gives None, and is reported by a later check."""
        if input_ids is None or labels.shape != (input_ids if targets is None else targets).shape:
            return None
        (batch, length), device = input_ids.shape, input_ids.device
        if perm_mask is not None and perm_mask.shape not in ((batch, length, length), (1, length, length)):
            return None
        mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.to(device)
        causal, labels = self.config.attn_type == "uni", labels.to(device)
        hidden = None if perm_mask is None else perm_mask.to(device) != 0
        if targets is None and queries_everywhere:
            targets = torch.arange(length, device=device).expand_as(input_ids)
        if targets is None:
            return HostCopy(content_stream_leaks(input_ids, labels, mask, hidden, causal))
        depth = 1 if causal else self.config.n_layer  # No earlier position of a causal model has seen a target.
        return HostCopy(query_stream_leaks(input_ids, labels, targets.to(device), mask, hidden, depth))
