"""The `compare` job: transformers' own XLNet against ours, on a user's model and texts."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Annotated, Any

import torch
import transformers
from torch import Tensor

from ..loading.models import default_device, load_config, load_tokenizer, load_trained, locate
from ..modeling.padding import last_token
from ..modeling.xlnet import heads, qa_heads
from ..modeling.xlnet.head_record import UNKNOWN
from ..modeling.xlnet.lm_head import XLNetLMHeadModel
from ..modeling.xlnet.model import XLNetModel
from ..options.declaring import PathLike, Results, job
from ..options.shared import ModelOptions
from ..tables.reading import refuse_unread_options
from ..tables.report import ReadReport
from ..tokenization.tokenization_xlnet import XLNetTokenizer
from .configuring import remembered, saved_names, task_for
from .kinds.answering import reads_question_first
from .kinds.formats import Example
from .options import ColumnOptions
from .splits import check_count, check_limit, task_source

TOKENIZERS = (XLNetTokenizer, transformers.XLNetTokenizer)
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


@dataclass
class CompareOptions(ModelOptions, ColumnOptions):
    file: Annotated[PathLike, "The rows, in any form that `predict` reads."]
    _: KW_ONLY
    tokenizer: Annotated[PathLike | None, "The tokenizer that your program loads, if it is not the model's own."] = None
    padding_side: Annotated[str | None, "left or right. By default the tokenizer's."] = None
    max_length: Annotated[int | None, "Cut texts to this many tokens. By default the trained length, or 512."] = None
    max_samples: Annotated[int | None, "Use only the first N rows."] = None
    batch_size: Annotated[int, "Rows at a time."] = 16


@job(CompareOptions)
def compare(options: CompareOptions) -> Results:
    """Run transformers' own XLNet and ours on the same texts, from the tokenizer to the head.

    A row's label is its class, its tokens' classes, its option or its answer's span. For a language model it is the
    likeliest token at each position, and for a regression the number to four digits. A model without a head has none.
    """
    model, config, batch_size = options.model, load_config(options.model), options.batch_size
    check_limit(options.max_samples)
    if config.model_type != "xlnet":
        raise ValueError(
            f"`compare` is for XLNet, which transformers also has. {model} is a {config.model_type} model."
        )
    if config.segment_len:
        raise ValueError(
            f"{model} reads long documents in segments, and transformers' XLNet cannot, so there is nothing to compare "
            "it with. Load it only after importing transformers_xl."
        )
    if options.padding_side not in (None, "left", "right") or batch_size < 1:
        raise ValueError("--padding-side must be left or right, and --batch-size at least 1.")
    name = (config.architectures or ["XLNetModel"])[0]
    if name not in OUR_CLASSES:
        raise ValueError(f"{model} is a {name}, and transformers has no such class to compare with.")
    task = task_for(options, None if "For" in name else "classification", config)
    source, report = task_source(task, options.file, options, "file"), ReadReport(str(options.file))
    refuse_unread_options(options, [source])
    examples = list(islice(task.read(source, False, report, saved_names(config)), options.max_samples))
    check_count(len(examples), report)

    vocabulary = locate(options.tokenizer or model)
    stock_model = getattr(transformers, name).from_pretrained(str(model)).to(default_device())
    our_tokenizer = stock_tokenizer = load_tokenizer(vocabulary)  # An XLNet may have any other tokenizer.
    if isinstance(our_tokenizer, XLNetTokenizer):
        our_tokenizer, stock_tokenizer = (cls.from_pretrained(vocabulary) for cls in TOKENIZERS)
    stock = _Contestant(stock_model, stock_tokenizer)
    ours = _Contestant(load_trained(OUR_CLASSES[name], model, config), our_tokenizer)
    if getattr(ours.model.config, "uses_segment_ids", None) == UNKNOWN:
        ours.model.config.uses_segment_ids = True  # Show what they would change, where a program gets an error.
    length = options.max_length or remembered(config).get("max_length") or DEFAULT_MAX_LENGTH
    is_reversed = "qa_head" in task.options and not reads_question_first(config, ours.tokenizer)
    for contestant in (stock, ours):
        contestant.tokenizer.padding_side = options.padding_side or contestant.tokenizer.padding_side
        contestant.max_length, contestant.is_reversed = length, is_reversed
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
    is_reversed: bool
    """Whether the passage comes before the question."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.seconds = model, tokenizer, 0.0
        self.is_stock = type(model) not in OUR_CLASSES.values()

    @torch.no_grad()
    def run(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Each example's `text`, `encoding`, `logits` and `label`."""
        started = time.perf_counter()
        sequences = [own[::-1] if self.is_reversed else own for example in examples for own in example.sequences]
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        inputs = self.tokenizer(sequences, is_split_into_words=isinstance(sequences[0], list), **options)
        if len(sequences) > len(examples):  # Each option of a multiple choice is a row.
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
            text = example.inputs.get("question") or example.texts[0]
            rows.append({"text": text, "encoding": encoding, "logits": logits.float(), "label": label})
        return rows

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
