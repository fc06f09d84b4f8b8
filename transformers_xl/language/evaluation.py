"""The `evaluate` job for language models."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from transformers import AutoModelForCausalLM

from ..inference.ids import tokenizer_of
from ..loading.models import FAMILIES, family_of, load_config, load_trained, with_overrides
from ..loading.precision import with_bf16
from ..options.declaring import Results, job
from ..options.shared import ModelOptions, PrecisionOptions, Split
from ..quantization.int8_format import is_int8
from ..tables.reading import refuse_unread_options
from .corpus import Corpus
from .job_data import CorpusFiles, NextTokenOptions, fit_to_model
from .perplexity import DynamicEvaluation, stream_loss
from .streams import NextTokenObjective, Streams, trained_tgt_len

MEMORY_SETTINGS = ("mem_len", "clamp_len", "same_length")


@dataclass
class EvaluateFileOptions(ModelOptions, NextTokenOptions, PrecisionOptions):
    file: CorpusFiles = None
    _: KW_ONLY
    split: Split = "validation"
    clamp_len: Annotated[int | None, "Encode greater distances as this one; -1 for no limit."] = None
    same_length: Annotated[bool | None, "Every position sees equally many keys."] = None
    batch_size: Annotated[int, "Cut the corpus into this many equal streams. Their first tokens are not scored."] = 1
    top_k: Annotated[int | None, "Also report the recall, MRR and NDCG of the next token among this many."] = None
    dynamic: Annotated[bool, "Learn from each segment after scoring it."] = False
    dynamic_learning_rate: Annotated[float, "How fast to learn."] = DynamicEvaluation.learning_rate
    dynamic_decay: Annotated[float, "How fast to return to the original weights."] = DynamicEvaluation.decay

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.file) == bool(self.dataset_name):
            raise ValueError("Pass either --file or --dataset-name.")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"--top-k must be at least 1, not {self.top_k}.")
        if self.dynamic and self.bf16:
            raise ValueError("--dynamic changes the weights after each segment, so it does not go with --bf16.")
        if not self.dynamic:
            self.refuse("without --dynamic", "dynamic_learning_rate", "dynamic_decay")
        if self.file:
            self.refuse("with --file", "split")


@job(EvaluateFileOptions)
@with_bf16
def evaluate_file(options: EvaluateFileOptions) -> Results:
    """The loss of a language model on a corpus. Lengths that are not given are the model's test settings."""
    model, config = options.model, load_config(options.model)
    if options.dynamic and (options.int8 or is_int8(config)):
        raise ValueError("--dynamic needs weights that can learn, so it does not go with --int8 or an int8 model.")
    if getattr(config, "attn_type", None) == "bi":
        options.refuse('on an XLNet whose attn_type is "bi"', "same_length")
    if family_of(config) not in FAMILIES:
        raise ValueError(f"--file evaluates Transformer-XL and XLNet, but {model} is a {config.model_type} model.")
    given = {name: getattr(options, name) for name in ("tgt_len", "reset_documents", *MEMORY_SETTINGS)}
    settings = {"tgt_len": trained_tgt_len(config), "reset_documents": False}
    settings |= getattr(config, "evaluation", None) or {}
    settings |= {name: value for name, value in given.items() if value is not None}
    objective = NextTokenObjective(
        settings.pop("tgt_len"), None, family_of(config), bool(settings.pop("reset_documents"))
    )
    may_be_spelled_out = bool(settings.pop("spelled_out", False))
    with_overrides(config, settings | {"segment_len": None})  # The streams are in segments already.
    if config.mem_len is None:
        config.mem_len = 384  # As in pretraining. Keeping everything would take time quadratic in the file's length.

    source = options.source(options.file, options.split).with_spelling(options.spelled_out, may_be_spelled_out)
    refuse_unread_options(options, source.parts)
    corpus = Corpus._of(source, None if source.holds_ids else tokenizer_of(model))
    fit_to_model(corpus, config)
    streams = Streams(corpus, objective, options.batch_size)
    adaptation = DynamicEvaluation(options.dynamic_learning_rate, options.dynamic_decay) if options.dynamic else None
    loaded = load_trained(AutoModelForCausalLM, model, config, options.int8)
    scores = stream_loss(loaded, streams, adaptation, top_k=options.top_k)
    used = {"tgt_len": objective.tgt_len} | {name: getattr(config, name) for name in MEMORY_SETTINGS}
    return {**scores, "tokens_in_file": len(corpus), **used, "batch_size": options.batch_size}
