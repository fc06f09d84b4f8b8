"""The `evaluate` job for language models."""

from typing import Any

from transformers import AutoModelForCausalLM

from ..integrations.int8_format import is_int8
from ..reading.files import PathLike
from ..reading.tables import check_reading_options
from ..runs.families import FAMILIES, family_of
from ..runs.loading import load_config, load_trained, with_overrides
from ..runs.precision import with_bf16
from ..runs.supported import refuse_unused
from .corpus import Corpus
from .job_data import DataOptions, fit_to_model, tokenizer_of
from .perplexity import DynamicEvaluation, stream_loss
from .sources import Paths
from .streams import NextTokenObjective, Streams, trained_tgt_len


@with_bf16
def evaluate_file(
    model: PathLike,
    file: Paths | None = None,
    *,
    dataset_name: str | None = None,
    dataset_config_name: str | None = None,
    split: str = "validation",
    tgt_len: int | None = None,
    mem_len: int | None = None,
    clamp_len: int | None = None,
    same_length: bool | None = None,
    reset_documents: bool | None = None,
    batch_size: int = 1,
    text_column: str = "text",
    encoding: str | None = None,
    dialect: str | None = None,
    spelled_out: bool | None = None,
    dynamic: bool = False,
    dynamic_learning_rate: float = DynamicEvaluation.learning_rate,
    dynamic_decay: float = DynamicEvaluation.decay,
    int8: bool = False,
    bf16: bool = False,
) -> dict[str, Any]:
    """The loss of a language model on a corpus. Lengths that are not given are the model's test settings.

    Args:
        model: A model folder or Hub id.
        file: Text, folders, tables of text or token ids, or .npy files of token ids.
        dataset_name: A Hub data set, in place of the file.
        dataset_config_name: Its configuration.
        split: Its split.
        tgt_len: Tokens in a segment.
        mem_len: Positions in the memory.
        clamp_len: Encode greater distances as this one; -1 for no limit.
        same_length: Every position sees equally many keys.
        reset_documents: Start each document afresh. By default, if the model was trained so.
        batch_size: Cut the corpus into this many equal streams. Their first tokens are not scored.
        text_column: The column or field with the text or the ids. By default text, or else input_ids.
        encoding: The text files' encoding, such as cp1252. By default UTF-8.
        dialect: A table's form: comma, semicolon, bar, tab or unquoted-tab.
        spelled_out: The text is written as the authors prepare enwik8 (104 105 32) or text8 (h i _).
        dynamic: Learn from each segment after scoring it.
        dynamic_learning_rate: How fast to learn.
        dynamic_decay: How fast to return to the original weights.
        int8: Multiply in 8-bit integers on the CPU, which is faster and changes the results slightly.
        bf16: Multiply in bfloat16, on a processor or GPU that has instructions for it.
    """
    if bool(file) == bool(dataset_name):
        raise ValueError("Pass either --file or --dataset-name.")
    if not dynamic:
        rate, decay = dynamic_learning_rate != DynamicEvaluation.learning_rate, dynamic_decay != DynamicEvaluation.decay
        refuse_unused("without --dynamic", dynamic_learning_rate=rate, dynamic_decay=decay)
    if file:
        refuse_unused("with --file", split=split != "validation")
    config = load_config(model)
    if dynamic and (int8 or is_int8(config)):
        raise ValueError("--dynamic needs weights that can learn, so it does not go with --int8 or an int8 model.")
    if getattr(config, "attn_type", None) == "bi":
        refuse_unused('on an XLNet whose attn_type is "bi"', same_length=same_length)
    if family_of(config) not in FAMILIES:
        raise ValueError(f"--file evaluates Transformer-XL and XLNet, but {model} is a {config.model_type} model.")
    given = {"tgt_len": tgt_len, "mem_len": mem_len, "clamp_len": clamp_len, "same_length": same_length}
    given["reset_documents"] = reset_documents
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

    data = DataOptions(
        dataset_name, dataset_config_name, text_column, encoding, dialect, spelled_out, may_be_spelled_out
    )
    source = data.source(file, split)
    check_reading_options(source.files, encoding, dialect)
    corpus = Corpus._of(source, None if source.holds_ids else tokenizer_of(model))
    fit_to_model(corpus, config)
    streams = Streams(corpus, objective, batch_size)
    adaptation = DynamicEvaluation(dynamic_learning_rate, dynamic_decay) if dynamic else None
    scores = stream_loss(load_trained(AutoModelForCausalLM, model, config, int8), streams, adaptation)
    used = {
        "tgt_len": objective.tgt_len,
        **{name: getattr(config, name) for name in ("mem_len", "clamp_len", "same_length")},
    }
    return {**scores, "tokens_in_file": len(corpus), **used, "batch_size": batch_size}
