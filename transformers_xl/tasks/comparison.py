"""The `compare` job: transformers' own XLNet against ours, on a user's model and texts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor

from ..modeling.padding import last_token
from ..modeling.xlnet import heads, qa_heads
from ..modeling.xlnet.lm_head import XLNetLMHeadModel
from ..modeling.xlnet.model import XLNetModel
from ..reading.files import PathLike
from ..reading.findings import Example, Reading
from ..reading.readers import read_examples
from ..reading.task_data import TaskData, check_limit
from ..runs.loading import default_device, load_config, load_trained, locate
from ..runs.supported import refuse_unused
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .catalogue import TASKS
from .formats.answering import reads_question_first
from .formats.texts import option_texts
from .models import remembered, task_of, unused_options, with_columns

OUR_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(XLNetModel, XLNetLMHeadModel, heads.XLNetForSequenceClassification),
        *(heads.XLNetForTokenClassification, heads.XLNetForMultipleChoice),
        *(qa_heads.XLNetForQuestionAnswering, qa_heads.XLNetForQuestionAnsweringSimple),
    )
}
ROWS_SHOWN = 10
DEFAULT_MAX_LENGTH = 512


def compare(
    model: PathLike,
    file: PathLike,
    *,
    tokenizer: PathLike | None = None,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    dialect: str | None = None,
    padding_side: str | None = None,
    max_length: int | None = None,
    max_samples: int | None = None,
    batch_size: int = 16,
) -> dict[str, Any]:
    """Run transformers' own XLNet and ours on the same texts, from the tokenizer to the head.

    A row's label is its class, its tokens' classes, its option or its answer's span. For a language model it is the
    likeliest token at each position, and for a regression the number to four digits. A model without a head has none.

    Args:
        model: An XLNet folder or Hub id.
        file: The rows, in any form that `predict` reads.
        tokenizer: The tokenizer that your program loads, if it is not the model's own.
        text_column: The text's or words' column, by name or number from 1.
        text_pair_column: The column with a second text.
        header: Whether there is a header, if the file leaves that open.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        padding_side: left or right. By default the tokenizer's.
        max_length: Cut texts to this many tokens. By default the trained length, or 512.
        max_samples: Use only the first N rows.
        batch_size: Rows at a time.
    """
    options, config = dict(locals()), load_config(model)
    check_limit(max_samples)
    if config.model_type != "xlnet":
        raise ValueError(
            f"`compare` is for XLNet, which transformers also has. {model} is a {config.model_type} model."
        )
    if padding_side not in (None, "left", "right") or batch_size < 1:
        raise ValueError("--padding-side must be left or right, and --batch-size at least 1.")
    name = (config.architectures or ["XLNetModel"])[0]
    if name not in OUR_CLASSES:
        raise ValueError(f"{model} is a {name}, and transformers has no such class to compare with.")
    task = task_of(config) if "For" in name else TASKS["classification"]
    refuse_unused(f"on the task {task.name}", **unused_options(task, options))
    task = with_columns(task, text_column, text_pair_column, None, config, header=header)
    source = TaskData(task, None, {"test": file}, encoding=encoding, dialect=dialect).sources("test")[""]
    examples = list(islice(read_examples(task, source, False, Reading(), set(config.id2label.values())), max_samples))
    if not examples:
        raise ValueError(f"{file} holds no examples.")

    vocabulary = locate(tokenizer or model)
    stock_model = getattr(transformers, name).from_pretrained(str(model)).to(default_device())
    stock = _Contestant(stock_model, transformers.XLNetTokenizer.from_pretrained(vocabulary))
    ours = _Contestant(load_trained(OUR_CLASSES[name], model, config), XLNetTokenizer.from_pretrained(vocabulary))
    length = max_length or remembered(config).get("max_length") or DEFAULT_MAX_LENGTH
    question_first = reads_question_first(config, ours.tokenizer)
    for contestant in (stock, ours):
        contestant.tokenizer.padding_side = padding_side or contestant.tokenizer.padding_side
        contestant.max_length, contestant.question_first = length, question_first
        contestant.run(examples[:1])  # The first call starts the libraries, so it is not timed.
        contestant.seconds = 0.0

    changed_encodings, changed_labels, largest = 0, 0, 0.0
    shown: list[dict[str, Any]] = []
    for first in range(0, len(examples), batch_size):
        batch = examples[first : first + batch_size]
        for number, (theirs, own) in enumerate(zip(stock.run(batch), ours.run(batch), strict=True), start=first):
            is_encoded_alike = theirs["encoding"] == own["encoding"]
            changed_encodings += not is_encoded_alike
            changed_labels += theirs["label"] != own["label"]
            if theirs["logits"].shape == own["logits"].shape and own["logits"].numel():
                largest = max(largest, float((theirs["logits"] - own["logits"]).abs().max()))
            if (not is_encoded_alike or theirs["label"] != own["label"]) and len(shown) < ROWS_SHOWN:
                row = {"row": number + 1, "text": own["text"], "same_encoding": is_encoded_alike}
                shown.append(row | {"stock_label": theirs["label"], "our_label": own["label"]})
    return {
        "rows": len(examples),
        "changed_encodings": changed_encodings,
        "changed_labels": changed_labels,
        "max_logit_difference": largest,
        "speedup": stock.seconds / ours.seconds,
        "first_differences": shown,
    }


class _Contestant:
    """A tokenizer and a model, used as an ordinary program uses them."""

    max_length: int
    question_first: bool

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.seconds = model, tokenizer, 0.0
        self.is_stock = type(model) not in OUR_CLASSES.values()

    @torch.no_grad()
    def run(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Each example's `text`, `encoding`, `logits` and `label`."""
        started = time.perf_counter()
        texts = [pair for example in examples for pair in self._texts(example)]
        inputs = self.tokenizer(
            *map(list, zip(*texts, strict=True)),
            padding=True,
            truncation=True,
            max_length=self.max_length,
            is_split_into_words="words" in examples[0],
            return_tensors="pt",
        )
        if "options" in examples[0]:
            if len({len(example["options"]) for example in examples}) > 1:
                raise ValueError("All questions must have the same number of options.")
            inputs = {name: rows.view(len(examples), -1, rows.shape[1]) for name, rows in inputs.items()}
        extra = {}
        if hasattr(self.model, "answer_class"):  # The beam-search head is told where the padding and `<cls>` are.
            extra = {"p_mask": 1.0 - inputs["attention_mask"], "cls_index": last_token(inputs["attention_mask"])}
        output = self.model(**{name: rows.to(self.model.device) for name, rows in {**inputs, **extra}.items()})
        arrays = {name: value.cpu() for name, value in output.items() if isinstance(value, Tensor)}
        self.seconds += time.perf_counter() - started
        rows = []
        for index, example in enumerate(examples):
            real = inputs["attention_mask"][index].bool()
            logits, label = self._result({name: array[index] for name, array in arrays.items()}, real)
            encoding = {name: ids[index][real].tolist() for name, ids in inputs.items()}
            text = example.get("question") or example.get("text") or " ".join(example.get("words", ()))
            rows.append({"text": text, "encoding": encoding, "logits": logits.float(), "label": label})
        return rows

    def _texts(self, example: Example) -> Iterator[tuple[Any, ...]]:
        if "options" in example:
            yield from ((example["text"], option) for option in option_texts(example))
        elif "context" in example:
            yield (example["question"], example["context"])[:: 1 if self.question_first else -1]
        elif "words" in example:
            yield (example["words"],)
        else:
            yield tuple(example[name] for name in ("text", "text_pair") if name in example)

    def _result(self, output: Mapping[str, Tensor], real: Tensor) -> tuple[Tensor, object]:
        """One row's logits and label. `real` is false at its padding, which no position counts."""
        config = self.model.config
        if "cls_logits" in output:
            scores = torch.stack([output["start_top_log_probs"][0], output["end_top_log_probs"][0]])
            span = [int(real[: output[name][0]].sum()) for name in ("start_top_index", "end_top_index")]
            scores = scores.log() if self.is_stock else scores  # transformers returns probabilities under that name.
            return torch.cat([scores, output["cls_logits"][None]]), span
        if "start_logits" in output:
            logits = torch.stack([output["start_logits"][real], output["end_logits"][real]])
            return logits, logits.argmax(dim=1).tolist()
        if "logits" not in output:
            return output["last_hidden_state"][real], None
        logits = output["logits"]
        if logits.dim() == 2:
            return logits[real], logits[real].argmax(dim=1).tolist()
        if real.dim() == 2:  # Multiple choice.
            return logits, int(logits.argmax())
        if config.problem_type == "multi_label_classification":
            return logits, [config.id2label[index] for index in (logits > 0).nonzero()[:, 0].tolist()]
        if config.problem_type == "regression" or len(logits) == 1:
            return logits, _Numbers(logits.tolist())
        return logits, config.id2label[int(logits.argmax())]


class _Numbers(list[float]):
    """A regression's label. Rounding errors do not change it."""

    def __ne__(self, other: object) -> bool:
        return not torch.allclose(torch.tensor(self), torch.tensor(other), rtol=1e-4, atol=1e-4)
