"""XLNet's language-model head."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..checks import IGNORE_INDEX, padding_mask
from ..heads.arguments import head_of
from ..heads.generation import MemoryGenerationMixin, keep_positions
from ..heads.losses import label_losses, mean_loss, only_where
from ..outputs import LanguageModelOutput
from ..processor import project
from ..tracing import has_values, is_tracing
from .config import XLNetConfig
from .model import XLNetModel
from .pretrained import XLNetPreTrainedModel


class XLNetLMHeadModel(MemoryGenerationMixin, XLNetPreTrainedModel):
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
        self.lm_loss: nn.Module = nn.Linear(config.d_model, config.vocab_size)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        if self.training and "forward" in vars(self) and self.config.attn_type == "bi":
            _warn_of_leak()  # A trainer such as TRL's has replaced `forward`, and is computing a causal loss itself.
        return self.lm_loss

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.lm_loss = new_embeddings

    def _next_token_inputs(self, tokens: Tensor) -> dict[str, Any]:
        after_input = torch.full((tokens.shape[0], 1), tokens.shape[1], device=tokens.device)
        memory = {"use_mems": True, "mem_len": self.config.mem_len or -1, "reuse_len": 0}
        return {"target_positions": after_input, "bi_data": False, **memory}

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
    ) -> LanguageModelOutput:
        """Predict the targets, or without any, each position from its content stream.

        Args:
            labels: [B, P] the targets' tokens, unshifted, or -100.
            logits_to_keep: Return the logits of only this many last positions, or of the given ones.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
        """
        text = input_ids, attention_mask, mems, perm_mask, target_mapping, token_type_ids, input_mask, inputs_embeds
        switches = use_mems, output_attentions, output_hidden_states
        targets = {"target_positions": target_positions, "input_q": input_q}
        options = {"use_cache": use_cache, "mem_len": mem_len, "reuse_len": reuse_len, "bi_data": bi_data}
        base = self.transformer(*text, *switches, return_dict=True, **targets, **options, resets=resets)
        logits = project(self.lm_loss, keep_positions(base.last_hidden_state, logits_to_keep))
        sees_ahead = self.config.attn_type == "bi" and perm_mask is None
        if labels is None:
            if self.training and sees_ahead and target_positions is None and logits.requires_grad:
                _warn_of_leak()  # The caller computes the loss.
            return LanguageModelOutput(logits=logits, **base.extras())
        batch, length = cast(Tensor, inputs_embeds if input_ids is None else input_ids).shape[:2]
        if target_mapping is not None:
            leaks = perm_mask is None
            labels = only_where(target_mapping.bool().any(dim=-1), labels)
        elif target_positions is not None:
            leaks = perm_mask is None and has_values(target_positions) and bool((target_positions < length).any())
            labels = only_where(target_positions >= 0, labels)
        else:
            leaks = (input_q is None or perm_mask is None) and _copies_input(labels, input_ids)
            leaks = leaks or (sees_ahead and _copies_input(labels, input_ids, shift=1))
            labels = only_where(padding_mask(attention_mask, input_mask, batch, length), labels)
        if leaks:
            _warn_of_leak()
        losses = label_losses(logits, labels)
        loss = mean_loss(losses, labels, num_items_in_batch)
        return LanguageModelOutput(loss=loss, logits=logits, losses=losses, **base.extras())


def _warn_of_leak() -> None:
    if not is_tracing():
        warnings.warn(
            "XLNet can see the tokens that it is asked to predict, so this loss means nothing unless they were masked "
            "out. Pass a perm_mask and a target_mapping for a factorization order, as PermutationCollator does.",
            stacklevel=3,
        )


def _copies_input(labels: Tensor, input_ids: Tensor | None, shift: int = 0) -> bool:
    """Whether each label that counts is the input token `shift` positions later."""
    if input_ids is None or not has_values(labels) or labels.shape != input_ids.shape:
        return False
    labels, later = labels[:, : labels.shape[1] - shift], input_ids[:, shift:].to(labels.device)
    counted = labels != IGNORE_INDEX
    return bool(counted.any() and (labels == later)[counted].all())
