"""The question-answering pipeline, which transformers 5 lacks."""

import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from transformers import Pipeline

_ENCODING = threading.Lock()
"""Each call sets the tokenizer's truncation, which all threads share."""


class QuestionAnsweringPipeline(Pipeline):
    """Finds the answer in a context of any length: `{"answer", "start", "end", "score"}`, or a list for `top_k` > 1.

    Options: `top_k`, `max_seq_len`, `doc_stride`, `max_answer_len` and `handle_impossible_answer`, which is on for a
    model that was fine-tuned on SQuAD 2.0 here. "No answer" is the empty string.
    """

    _load_tokenizer: Any = True
    _load_processor: Any = False
    _load_image_processor: Any = False
    _load_feature_extractor: Any = False

    def __call__(  # type: ignore[override]
        self, inputs: object = None, context: object = None, *, question: object = None, **options: object
    ) -> Any:
        question = inputs if question is None and context is not None else question
        if isinstance(question, list):
            contexts = context if isinstance(context, list) else [context] * len(question)
            if len(contexts) != len(question):
                raise ValueError(f"There are {len(question)} questions, but {len(contexts)} contexts.")
            inputs = [{"question": q, "context": c} for q, c in zip(question, contexts, strict=True)]
        elif question is not None:
            inputs = {"question": question, "context": context}
        return super().__call__(inputs, **options)

    def _sanitize_parameters(self, top_k: int | None = None, **options: object) -> tuple[object, ...]:
        if unknown := options.keys() - {"max_seq_len", "doc_stride", "max_answer_len", "handle_impossible_answer"}:
            raise TypeError(f"The question-answering pipeline has no option {min(unknown)!r}.")
        return options, options, options | ({} if top_k is None else {"top_k": top_k})

    def _runner(
        self,
        max_seq_len: int | None = None,
        doc_stride: int | None = None,
        handle_impossible_answer: bool | None = None,
        **_: object,
    ) -> Any:
        from ..tasks.catalogue import TASKS
        from ..tasks.configuring import remembered
        from ..tasks.runner import TaskRunner

        is_trained_so = remembered(self.model.config).get("task") == "squad_v2"
        may_abstain = is_trained_so if handle_impossible_answer is None else handle_impossible_answer
        task = TASKS["squad_v2" if may_abstain else "squad"]
        return TaskRunner(task, self.model, self.tokenizer, max_seq_len or None, doc_stride)

    def preprocess(self, input_: Any, **options: Any) -> Any:
        for name in ("question", "context"):
            if not (isinstance(input_, dict) and isinstance(input_.get(name), str) and input_[name].strip()):
                raise ValueError(f"Each input needs a {name}, which is a text that is not empty.")
        with _ENCODING:
            format = self._runner(**options).format
            example = format.example_class(input_["question"], input_["context"])
            return {"examples": [example], "windows": format.encode([example])}

    def _forward(self, input_tensors: Any, windows_at_once: int = 8, **options: Any) -> Any:  # type: ignore[override]
        flat = [window for windows in input_tensors["windows"] for window in windows]
        outputs = iter(self._runner(**options).run(flat, windows_at_once))
        return {**input_tensors, "outputs": [list(islice(outputs, len(own))) for own in input_tensors["windows"]]}

    def postprocess(self, model_outputs: Any, top_k: int = 1, index: int = 0, **options: Any) -> Any:  # type: ignore[override]
        format = self._runner(**options).format
        format.max_answer_length = options.get("max_answer_len") or format.max_answer_length
        found = [model_outputs[name][index] for name in ("examples", "windows", "outputs")]
        decoded = format.decode(*found)
        best = {name: decoded[name] for name in ("answer", "start", "end", "score")}
        return best if top_k == 1 else [best, *(own for own in format.candidates(*found)[0] if own != best)][:top_k]

    def get_iterator(
        self, inputs: Iterable[object], num_workers: int, batch_size: int, *options: Any
    ) -> Iterator[object]:
        """Batch the windows of several questions, which transformers' own batching cannot pad."""
        before, during, after = options
        remaining = iter(inputs)
        while prepared := [self.preprocess(item, **before) for item in islice(remaining, batch_size)]:
            joined = {name: [part[name][0] for part in prepared] for name in ("examples", "windows")}
            outputs = self._forward(joined, max(batch_size, 8), **during)
            yield from (self.postprocess(outputs, index=index, **after) for index in range(len(prepared)))
