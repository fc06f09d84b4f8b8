"""Transformer-XL's heads."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..checks import IGNORE_INDEX, HostCopy, check_ids, check_shape, check_tokens, is_tracing, padding_mask
from ..fast.dispatch import reading_only
from ..fast.fast_modules import with_fast_ops
from ..heads.arguments import head_of
from ..heads.generation import MemoryGenerationMixin, keep_positions
from ..heads.long_documents import classify_in_segments
from ..heads.long_rows import read_in_segments
from ..heads.losses import class_loss, classification_loss, mean_loss, one_per_row, only_where
from ..heads.segments import classifies_in_segments, refuse_in_segments, segment_len_for
from ..outputs import LanguageModelOutput, LogitsOutput, passed_on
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
            segment_len: Overrides the config for this call. -1 reads the input in one piece.
            **shifted: Only `shift_labels`.
        """
        shift_labels = shifted.pop("shift_labels", None)
        if shifted:
            raise TypeError(f"{type(self).__name__}.forward() got an unexpected keyword argument {min(shifted)!r}")
        inputs = input_ids, mems, head_mask, inputs_embeds, output_attentions, output_hidden_states
        options: dict[str, Any] = {"use_cache": use_cache, "mem_len": mem_len, "detach_mems": detach_mems}
        overrides = {"clamp_len": clamp_len, "same_length": same_length}
        options |= {name: value for name, value in overrides.items() if value is not None}
        name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
        targets = None
        if given is not None:
            check_shape(name, given, *check_tokens(input_ids, inputs_embeds, self.config))
            targets = HostCopy(next_tokens(given, shift_labels is not None, attention_mask, resets))
        base = _read_rows(self, inputs, attention_mask, resets, options, segment_len)
        hidden, size = base.last_hidden_state, self.config.vocab_size
        if targets is not None:
            check_ids(name, targets, size, f"the vocabulary has {size} tokens", IGNORE_INDEX)
        if output_logits is None:
            costly = self.config.cutoffs and (self.training or size > LARGE_VOCABULARY)
            output_logits = targets is None or not costly
        scored = keep_positions(hidden, logits_to_keep) if output_logits else None
        losses, logits = with_fast_ops(self.crit, hidden)(hidden, targets=targets, scored=scored, both=True)
        if targets is None:
            return LanguageModelOutput(logits=logits, **passed_on(base))
        loss = mean_loss(losses, targets.tensor, num_items_in_batch)
        losses = losses[:, :-1] if shift_labels is None else losses
        return LanguageModelOutput(loss=loss, logits=logits, losses=losses, **passed_on(base))


def _read_rows(
    model: Any,
    inputs: tuple[Any, ...],
    attention_mask: Tensor | None,
    resets: Tensor | None,
    options: dict[str, Any],
    segment_len: int | None = None,
) -> Any:
    """The base model's output, from one call or from one for each segment. `inputs` are its first arguments."""
    input_ids, mems, head_mask, inputs_embeds, output_attentions, output_hidden_states = inputs
    batch, length = check_tokens(input_ids, inputs_embeds, model.config)
    segment_len = segment_len_for(model, inputs_embeds if input_ids is None else input_ids, segment_len)
    if segment_len is None:
        return model.transformer(*inputs, attention_mask=attention_mask, resets=resets, **options, return_dict=True)
    by_token = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "resets": resets}
    each = {
        "head_mask": head_mask,
        "output_attentions": output_attentions,
        "output_hidden_states": output_hidden_states,
    }
    mask = padding_mask(attention_mask, None, batch, length)
    return read_in_segments(model.transformer, segment_len, by_token, mask, mems, options | each, is_tracing())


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
        batch, length = check_tokens(input_ids, inputs_embeds, self.config)
        mask = text = padding_mask(attention_mask, None, batch, length)
        if text is None and input_ids is not None and self.config.pad_token_id is not None:
            # The pad token may also be a real symbol, such as `<unk>`, so it is padding only at the two ends.
            tokens_so_far = (input_ids != self.config.pad_token_id).long().cumsum(dim=1)
            tokens_before = F.pad(tokens_so_far[:, :-1], (1, 0))
            mask = tokens_so_far > 0  # No token can see the pads after it, which transformers 4 leaves in `mems`.
            text = mask & (tokens_before < tokens_so_far[:, -1:])
        targets = None if labels is None else HostCopy(one_per_row(labels))
        if classifies_in_segments(self, inputs_embeds if input_ids is None else input_ids):
            refuse_in_segments(head_mask=head_mask, resets=resets, output_attentions=output_attentions or None)
            by_token = {"input_ids": input_ids, "inputs_embeds": inputs_embeds}
            each = {"mem_len": mem_len, "output_hidden_states": output_hidden_states, "detach_mems": detach_mems}
            return classify_in_segments(
                self, by_token, text, mems, 0, each, targets, num_items_in_batch, not is_tracing(), output_segments
            )
        if text is None:
            text = cast(Tensor, inputs_embeds if input_ids is None else input_ids).new_ones(batch, length)
        inputs = input_ids, mems, head_mask, inputs_embeds, output_attentions, output_hidden_states
        options = {"attention_mask": mask, "use_cache": use_cache, "mem_len": mem_len, "resets": resets}
        last = last_token(text)
        with reading_only(self.transformer, last):
            base = self.transformer(*inputs, **options, detach_mems=detach_mems, return_dict=True)
        logits = self.score(take_positions(base.last_hidden_state, last[:, None])[:, 0])
        loss = None if targets is None else classification_loss(logits, targets, self.config, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **passed_on(base))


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
        inputs = input_ids, mems, head_mask, inputs_embeds, output_attentions, output_hidden_states
        options = {"use_cache": use_cache, "mem_len": mem_len, "detach_mems": detach_mems}
        is_token = padding_mask(attention_mask, None, *check_tokens(input_ids, inputs_embeds, self.config))
        targets = None if labels is None else HostCopy(only_where(is_token, labels))
        base = _read_rows(self, inputs, attention_mask, resets, options)
        logits = self.classifier(base.last_hidden_state)
        loss = None if targets is None else class_loss(logits, targets, num_items_in_batch)
        return LogitsOutput(loss=loss, logits=logits, **passed_on(base))
