"""Pipelines. Four of transformers' are replaced by subclasses that differ only for these two models."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from transformers import AutoModelForQuestionAnswering, Pipeline, pipelines
from transformers.pipelines import feature_extraction, fill_mask, text_generation, token_classification
from transformers.pipelines.text_generation import ReturnType

from .modeling.infilling import blank_inputs
from .modeling.pretrained import RecurrentPreTrainedModel


def _is_ours(model: Any) -> bool:
    return isinstance(model.get_base_model() if hasattr(model, "get_base_model") else model, RecurrentPreTrainedModel)


class TextGenerationPipeline(text_generation.TextGenerationPipeline):
    """No hidden text goes before the prompt, and no `<sep>` `<cls>` after it. `prefix=` adds a warm-up text."""

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if _is_ours(model):
            self.XL_PREFIX = ""
        super().__init__(model, *args, **kwargs)  # type: ignore[no-untyped-call]

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self.model):
            kwargs.setdefault("add_special_tokens", False)
        return super().preprocess(*args, **kwargs)  # type: ignore[no-untyped-call]

    def postprocess(
        self, model_outputs: Any, return_type: Any = ReturnType.FULL_TEXT, *args: Any, **kwargs: Any
    ) -> Any:
        records = super().postprocess(model_outputs, return_type, *args, **kwargs)  # type: ignore[no-untyped-call]
        prompt, ids = model_outputs["prompt_text"], model_outputs["input_ids"]
        if _is_ours(self.model) and return_type != ReturnType.TENSORS and isinstance(prompt, str) and ids is not None:
            from .training.texts import continuation

            skip = kwargs.get("skip_special_tokens") is not False
            for record, sequence in zip(records, model_outputs["generated_sequence"][0].tolist(), strict=True):
                added = continuation(self.tokenizer, sequence, ids.shape[-1], skip_special_tokens=skip)
                record["generated_text"] = prompt + added if return_type == ReturnType.FULL_TEXT else added
        return records


class FillMaskPipeline(fill_mask.FillMaskPipeline):
    """XLNet never saw `<mask>` in training, so the masks are hidden from the text and predicted by the query stream."""

    def _forward(self, model_inputs: Any) -> Any:  # type: ignore[override]
        if not _is_ours(self.model):
            return super()._forward(model_inputs)  # type: ignore[no-untyped-call]
        masks = model_inputs["input_ids"] == self.tokenizer.mask_token_id  # type: ignore[union-attr]
        output = self.model(**model_inputs, input_q=masks, **blank_inputs(masks, jointly=False))
        return {"logits": output.logits, "input_ids": model_inputs["input_ids"]}


class FeatureExtractionPipeline(feature_extraction.FeatureExtractionPipeline):
    """A text gets the same features in any batch: `mems` is not taken for one, and padding is dropped."""

    def _forward(self, model_inputs: Any) -> Any:  # type: ignore[override]
        if not _is_ours(self.model):
            return super()._forward(model_inputs)  # type: ignore[no-untyped-call]
        return {"features": self.model(**model_inputs, use_cache=False)[0], "real": model_inputs["attention_mask"] != 0}

    def postprocess(self, model_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self.model):
            model_outputs = [model_outputs["features"][model_outputs["real"]][None]]
        return super().postprocess(model_outputs, *args, **kwargs)  # type: ignore[no-untyped-call]


class TokenClassificationPipeline(token_classification.TokenClassificationPipeline):
    """A token's `index` does not count the padding on its left."""

    def gather_pre_entities(self, sentence: str, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        entities = super().gather_pre_entities(sentence, input_ids, *args, **kwargs)
        if _is_ours(self.model):
            padding = (input_ids != self.tokenizer.pad_token_id).tolist().index(True)  # type: ignore[union-attr]
            for entity in entities:
                entity["index"] -= padding
        return entities


class QuestionAnsweringPipeline(Pipeline):
    """Finds the answer in a context of any length: `{"answer", "start", "end", "score"}`, or a list for `top_k` > 1.

    Options: `top_k`, `max_seq_len`, `doc_stride`, `max_answer_len` and `handle_impossible_answer`, which is on for a
    model that was fine-tuned on SQuAD 2.0 here. "No answer" is the empty string.
    """

    _load_tokenizer: Any = True
    _load_processor: Any = False
    _load_image_processor: Any = False
    _load_feature_extractor: Any = False

    def __call__(self, inputs: Any = None, context: Any = None, *, question: Any = None, **options: Any) -> Any:  # type: ignore[override]
        question = inputs if question is None and context is not None else question
        if isinstance(question, list):
            contexts = context if isinstance(context, list) else [context] * len(question)
            if len(contexts) != len(question):
                raise ValueError(f"There are {len(question)} questions, but {len(contexts)} contexts.")
            inputs = [{"question": q, "context": c} for q, c in zip(question, contexts, strict=True)]
        elif question is not None:
            inputs = {"question": question, "context": context}
        return super().__call__(inputs, **options)  # type: ignore[no-untyped-call]

    def _sanitize_parameters(self, top_k: int | None = None, **options: Any) -> tuple[Any, Any, Any]:
        for name in options.keys() - {"max_seq_len", "doc_stride", "max_answer_len", "handle_impossible_answer"}:
            raise TypeError(f"The question-answering pipeline has no option {name!r}.")
        return options, options, options | ({} if top_k is None else {"top_k": top_k})

    def _format(
        self,
        max_seq_len: int | None = None,
        doc_stride: int | None = None,
        max_answer_len: int | None = None,
        handle_impossible_answer: bool | None = None,
    ) -> Any:
        from .training.task_models import make_format, remembered
        from .training.tasks import TASKS

        stored = remembered(self.model.config)
        may_abstain = stored.get("task") == "squad_v2" if handle_impossible_answer is None else handle_impossible_answer
        task = TASKS["squad_v2" if may_abstain else "squad"]
        length = max_seq_len or stored.get("max_length", task.max_length)
        stride = stored.get("doc_stride") if doc_stride is None else doc_stride
        form: Any = make_format(task, self.model, self.tokenizer, length, stride)
        form.max_answer_length = max_answer_len or form.max_answer_length
        return form

    def preprocess(self, input_: Any, **options: Any) -> Any:
        for name in ("question", "context"):
            if not (isinstance(input_, dict) and isinstance(input_.get(name), str) and input_[name].strip()):
                raise ValueError(f"Each input needs a {name}, which is a text that is not empty.")
        example = {name: input_[name] for name in ("question", "context")}
        return {"examples": [example], "windows": self._format(**options).encode([example])}

    def _forward(self, input_tensors: Any, windows_at_once: int = 8, **options: Any) -> Any:  # type: ignore[override]
        from .training.task_runner import run_features

        flat = [window for windows in input_tensors["windows"] for window in windows]
        outputs = iter(run_features(self._format(**options), flat, windows_at_once))
        return {**input_tensors, "outputs": [list(islice(outputs, len(own))) for own in input_tensors["windows"]]}

    def postprocess(self, model_outputs: Any, top_k: int = 1, index: int = 0, **options: Any) -> Any:  # type: ignore[override]
        form, found = (
            self._format(**options),
            [model_outputs[name][index] for name in ("examples", "windows", "outputs")],
        )
        best = {
            name: value for name, value in form.decode(*found).items() if name in ("answer", "start", "end", "score")
        }
        return best if top_k == 1 else [best, *(other for other in form.candidates(*found)[0] if other != best)][:top_k]

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *options: Any) -> Iterator[Any]:
        """Batch the windows of several questions, which transformers' own batching cannot pad."""
        before, during, after = options
        remaining = iter(inputs)
        while prepared := [self.preprocess(item, **before) for item in islice(remaining, batch_size)]:
            joined = {name: [part[name][0] for part in prepared] for name in ("examples", "windows")}
            outputs = self._forward(joined, max(batch_size, 8), **during)
            yield from (self.postprocess(outputs, index=index, **after) for index in range(len(prepared)))


def register_pipelines() -> None:
    tasks = pipelines.PIPELINE_REGISTRY.supported_tasks
    for task, ours in (
        ("text-generation", TextGenerationPipeline),
        ("fill-mask", FillMaskPipeline),
        ("feature-extraction", FeatureExtractionPipeline),
        ("token-classification", TokenClassificationPipeline),
    ):
        current = tasks[task]["impl"]  # A class, or its dotted name.
        if getattr(current, "__module__", current).startswith("transformers."):  # Another plugin's choice stands.
            tasks[task]["impl"] = ours
    answering = {"impl": QuestionAnsweringPipeline, "pt": (AutoModelForQuestionAnswering,), "type": "text"}
    tasks.setdefault("question-answering", answering)
    getattr(pipelines, "REMOVED_TASKS", {}).pop("question-answering", None)
