"""Transformer-XL's heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..checks import IGNORE_INDEX, HostCopy, check_ids, check_shape, padding_mask
from ..fast.plan import Hints
from ..heads.classifying import classify_rows, classify_tokens
from ..heads.generation import MemoryGenerationMixin, keep_positions
from ..heads.losses import mean_loss, only_where
from ..long_rows import Inputs, Rows, read_once, read_rows, segment_len_for
from ..outputs import LanguageModelOutput, LogitsOutput, head_of, passed_on
from ..padding import last_token, take_positions
from ..remote_code import IS_REMOTE_CODE
from .adaptive import AdaptiveSoftmax
from .config import TransfoXLConfig
from .model import TransfoXLModel
from .pretrained import TransfoXLPreTrainedModel

LARGE_VOCABULARY = 2**16


class TransfoXLLMHeadModel(MemoryGenerationMixin, TransfoXLPreTrainedModel):
    """Transformer-XL as a language model.

    Args:
        config: A `TransfoXLConfig`.
    """

    accepts_loss_kwargs = True

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config)
        self.transformer = TransfoXLModel(config)
        self.crit = AdaptiveSoftmax(config)
        self.loss_type = "ForCausalLM"  # Trainer then leaves each row's first label out of its count.
        if IS_REMOTE_CODE:  # Trainer's label smoothing shifts labels only for the names in this table.
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(config.model_type, type(self).__name__)
        self._tied_weights_keys = self._ties()
        self.post_init()

    def _ties(self) -> dict[str, str]:
        config, ties = self.config, {}
        if config.tie_word_embeddings:
            for table in range(len(self.crit.out_layers)):
                ties[f"crit.out_layers.{table}.weight"] = f"transformer.word_emb.emb_layers.{table}.weight"
        for cluster, tied in zip(range(len(self.crit.out_projs)), config.tie_projs or [], strict=False):
            if tied:
                table = cluster if config.div_val > 1 else 0
                ties[f"crit.out_projs.{cluster}"] = f"transformer.word_emb.emb_projs.{table}"
        return ties

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        # transformers would also undo the projections' ties when `tie_word_embeddings` is off.
        return self._ties()

    def get_output_embeddings(self) -> nn.Module:
        """The linear layer whose softmax is the prediction, if there is such a one, and else the adaptive softmax."""
        return self.crit if self.config.cutoffs or len(self.crit.out_projs) else self.crit.out_layers[0]

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        if isinstance(new_embeddings, AdaptiveSoftmax):
            self.crit = new_embeddings
        else:
            self.crit.out_layers[-1] = new_embeddings

    def _prepare_attention_mask_for_generation(self, inputs_tensor: Tensor, *args: object, **kwargs: object) -> Any:
        # These vocabularies pad with a real symbol, so only the caller's mask can say what is padding.
        return torch.ones(inputs_tensor.shape[:2], dtype=torch.long, device=inputs_tensor.device)

    def _next_token_inputs(self, tokens: Tensor) -> dict[str, Any]:
        return {"logits_to_keep": 1}

    @head_of(TransfoXLModel.forward)
    def forward(
        self,
        input_ids: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        head_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        resets: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        output_logits: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        detach_mems: bool = True,
        segment_len: int | None = None,
        clamp_len: int | None = None,
        same_length: bool | None = None,
        hints: Hints | None = None,
        **shifted: Tensor | None,
    ) -> LanguageModelOutput:
        """Predict each next token. `logits` are normalised log-probabilities.

        Args:
            labels: [B, T] the tokens themselves, or -100. They are shifted here, so T - 1 of them are scored.
                No position predicts across a reset.
            shift_labels: [B, T] each position's next token, so that none is lost between segments. It is not in the
                signature, because Trainer reports no loss unless a batch has every argument with "label" in its name.
            logits_to_keep: Return the logits of only this many last positions, or of the given ones.
            output_logits: Whether to return logits. By default yes, except that an adaptive softmax with labels skips
                them in training, and also in evaluation if it has more than 65,536 words.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
            **shifted: Only `shift_labels`.
        """
        shift_labels = shifted.pop("shift_labels", None)
        if shifted:
            raise TypeError(f"{type(self).__name__}.forward() got an unexpected keyword argument {min(shifted)!r}")
        rows = Rows(input_ids, inputs_embeds, attention_mask, resets=resets)
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems)
        inputs = inputs._replace(head_mask=head_mask, clamp_len=clamp_len, same_length=same_length)
        hints = hints or Hints()
        name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
        targets = None
        if given is not None:
            check_shape(name, given, *rows.tokens(self.config).shape[:2])
            targets = HostCopy(next_tokens(given, shift_labels is not None, attention_mask, resets), hints.transfer)
        base = read_rows(self.transformer, inputs, hints, segment_len)
        hidden, size = base.last_hidden_state, self.config.vocab_size
        if not self.config.cutoffs:  # `set_output_embeddings` may have brought a larger layer.
            size = getattr(self.crit.out_layers[0], "out_features", size)
        if targets is not None:
            check_ids(name, targets, size, f"the vocabulary has {size} tokens", IGNORE_INDEX)
        if output_logits is None:
            costly = self.config.cutoffs and (self.training or size > LARGE_VOCABULARY)
            output_logits = targets is None or not costly
        scored = keep_positions(hidden, logits_to_keep) if output_logits else None
        losses, logits = self.crit(hidden, targets=targets, scored=scored, both=True)
        if targets is None:
            return LanguageModelOutput(logits=logits, **passed_on(base))
        loss = mean_loss(losses, targets.tensor, num_items_in_batch)
        losses = losses[:, :-1] if shift_labels is None else losses
        return LanguageModelOutput(loss=loss, logits=logits, losses=losses, **passed_on(base))


def next_tokens(labels: Tensor, are_shifted: bool, attention_mask: Tensor | None, resets: Tensor | None) -> Tensor:
    """[B, T] what each position predicts. Padding neither predicts nor is predicted."""
    is_token = padding_mask(attention_mask, None, *labels.shape)
    if not are_shifted:
        labels = only_where(is_token, only_where(resets == 0, labels) if isinstance(resets, Tensor) else labels)
        labels = F.pad(labels, (0, 1), value=IGNORE_INDEX)[:, 1:]
    return only_where(is_token, labels)


class TransfoXLForSequenceClassification(TransfoXLPreTrainedModel):
    """Classifies, or regresses on, the last token that is not padding.

    Args:
        config: A `TransfoXLConfig`.
    """

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = TransfoXLModel(config)
        self.score = nn.Linear(config.d_model, self.num_labels, bias=False)
        self.post_init()

    @head_of(TransfoXLModel.forward)
    def forward(
        self,
        input_ids: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        head_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = None,
        mem_len: int | None = None,
        resets: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        detach_mems: bool = True,
        output_segments: bool = False,
    ) -> LogitsOutput:
        """Without `attention_mask`, the `pad_token_id`s at the start and at the end of a row are its padding.

        Args:
            labels: [B] classes, or [B, num_labels] numbers, as the config's `problem_type` says.
            num_items_in_batch: What to divide the summed loss by, if not this batch's number of labels.
            output_segments: Also return `segment_logits` and `segment_lengths`, if the input is read in segments.
        """
        rows = Rows(input_ids, inputs_embeds, attention_mask, resets=resets)
        is_text = rows.is_token(self.config)
        if is_text is None and input_ids is not None and self.config.pad_token_id is not None:
            # The pad token may also be a real symbol, such as `<unk>`, so it is padding only at the two ends.
            tokens_so_far = (rows.tokens(self.config) != self.config.pad_token_id).long().cumsum(dim=1)
            is_text = (tokens_so_far > 0) & (F.pad(tokens_so_far[:, :-1], (1, 0)) < tokens_so_far[:, -1:])
            # No token can see the pads after it. In one piece they stay in `mems`, as in transformers 4.
            rows = rows._replace(attention_mask=is_text if segment_len_for(self, rows) else tokens_so_far > 0)
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems)

        def read(piece: Inputs, hints: Hints, is_segment: bool) -> LogitsOutput:
            tokens, mask = piece.rows.tokens(self.config), piece.rows.attention_mask if is_segment else is_text
            hints.read_positions = last = last_token(tokens.new_ones(tokens.shape[:2]) if mask is None else mask)
            base = read_once(self.transformer, piece._replace(head_mask=head_mask), hints)
            logits = self.score(take_positions(base.last_hidden_state, last[:, None])[:, 0])
            return LogitsOutput(logits=logits, **passed_on(base))

        return classify_rows(self, read, inputs, labels, num_items_in_batch, output_segments)


class TransfoXLForTokenClassification(TransfoXLPreTrainedModel):
    """Classifies each token, from that token and what lies before it.

    Args:
        config: A `TransfoXLConfig`.
    """

    accepts_loss_kwargs = True

    def __init__(self, config: TransfoXLConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.transformer = TransfoXLModel(config)
        self.classifier = nn.Linear(config.d_model, self.num_labels)
        self.post_init()

    @head_of(TransfoXLModel.forward)
    def forward(
        self,
        input_ids: Tensor | None = None,
        mems: Sequence[Tensor] | None = None,
        head_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        attention_mask: Tensor | None = None,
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
        rows = Rows(input_ids, inputs_embeds, attention_mask, resets=resets)
        inputs = Inputs(rows, mems, output_attentions, output_hidden_states, use_cache, mem_len, detach_mems)
        return classify_tokens(self, inputs._replace(head_mask=head_mask), labels, num_items_in_batch)
