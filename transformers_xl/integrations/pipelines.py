"""Pipelines. Four of transformers' are replaced by subclasses that differ only for these two models."""

from typing import Any

from torch import Tensor, nn
from transformers.pipelines import feature_extraction, fill_mask, text_generation, token_classification
from transformers.pipelines.text_generation import ReturnType

from ..inference.infilling import blank_inputs
from ..modeling.heads.generation import continuation
from ..modeling.long_rows import evaluation_lengths
from .adapters import our_model_in


def _is_ours(model: Any) -> bool:
    return our_model_in(model) is not None


class TextGenerationPipeline(text_generation.TextGenerationPipeline):
    """No hidden text goes before the prompt, and no `<sep>` `<cls>` after it. `prefix=` adds a warm-up text."""

    def __init__(self, model: nn.Module, *args: object, **kwargs: object) -> None:
        if _is_ours(model):
            self.XL_PREFIX = ""
        super().__init__(model, *args, **kwargs)

    def preprocess(self, *args: object, **kwargs: object) -> Any:
        if _is_ours(self.model):
            kwargs.setdefault("add_special_tokens", False)
        return super().preprocess(*args, **kwargs)

    def postprocess(
        self, model_outputs: Any, return_type: Any = ReturnType.FULL_TEXT, *args: Any, **kwargs: Any
    ) -> Any:
        records = super().postprocess(model_outputs, return_type, *args, **kwargs)
        prompt, ids = model_outputs["prompt_text"], model_outputs["input_ids"]
        if _is_ours(self.model) and return_type != ReturnType.TENSORS and isinstance(prompt, str) and ids is not None:
            skip = kwargs.get("skip_special_tokens") is not False
            for record, sequence in zip(records, model_outputs["generated_sequence"][0].tolist(), strict=True):
                added = continuation(self.tokenizer, sequence, ids.shape[-1], skip_special_tokens=skip)
                record["generated_text"] = prompt + added if return_type == ReturnType.FULL_TEXT else added
        return records


class FillMaskPipeline(fill_mask.FillMaskPipeline):
    """XLNet never saw `<mask>` in training, so the masks are hidden from the text and predicted by the query stream."""

    def _forward(self, model_inputs: dict[str, Tensor]) -> object:  # type: ignore[override]
        if not _is_ours(self.model):
            return super()._forward(model_inputs)
        masks = model_inputs["input_ids"] == self.tokenizer.mask_token_id  # type: ignore[union-attr]
        output = self.model(**model_inputs, input_q=masks, **blank_inputs(masks, jointly=False))
        return {"logits": output.logits, "input_ids": model_inputs["input_ids"]}


class FeatureExtractionPipeline(feature_extraction.FeatureExtractionPipeline):
    """A text gets the same features in any batch: `mems` is not taken for one, and padding is dropped.

    A causal base model reads a long text in segments, as `evaluate` does.
    """

    def _forward(self, model_inputs: dict[str, Tensor]) -> object:  # type: ignore[override]
        if not _is_ours(self.model):
            return super()._forward(model_inputs)
        model: Any = our_model_in(self.model)
        is_token = model_inputs["attention_mask"] != 0
        is_causal_body = model is model.base_model and model.config.attn_type != "bi"
        options = evaluation_lengths(model.config) if is_causal_body else {}
        return {"features": self.model(**model_inputs, **options, use_cache=False)[0], "real": is_token}

    def postprocess(self, model_outputs: Any, *args: object, **kwargs: object) -> object:
        if _is_ours(self.model):
            model_outputs = [model_outputs["features"][model_outputs["real"]][None]]
        return super().postprocess(model_outputs, *args, **kwargs)


class TokenClassificationPipeline(token_classification.TokenClassificationPipeline):
    """A token's `index` does not count the padding on its left."""

    def gather_pre_entities(self, sentence: str, input_ids: Any, *args: Any, **kwargs: Any) -> list[dict[str, int]]:
        entities = super().gather_pre_entities(sentence, input_ids, *args, **kwargs)
        if _is_ours(self.model):
            padding = (input_ids != self.tokenizer.pad_token_id).tolist().index(True)  # type: ignore[union-attr]
            for entity in entities:
                entity["index"] -= padding
        return entities
