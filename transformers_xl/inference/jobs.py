"""The `generate`, `fill` and `score` jobs."""

import math
import sys
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed
from transformers.generation.streamers import BaseStreamer

from ..files.display import printable
from ..loading.models import load_trained
from ..loading.precision import with_bf16
from ..modeling.heads.generation import continuation
from ..options.declaring import PathLike, Results, job
from ..options.shared import BatchSize, EncodingOptions, ModelOptions, PrecisionOptions
from ..tables.files import File
from .fasta import fasta_records, is_fasta
from .ids import BareIds, text_tokenizer, tokenizer_or_ids
from .infilling import MAX_BEAMS, fill_blanks
from .scoring import check_context, score

STREAM_CONTEXT = 16
"""Tokens decoded along with each new one, which decide the space before it."""
Beams = Annotated[int, "The width of the beam search."]


@dataclass
class GenerateOptions(ModelOptions, PrecisionOptions):
    prompt: Annotated[str, "The text to continue. A model without a tokenizer takes ids: 7 14 21."]
    _: KW_ONLY
    max_new_tokens: Annotated[int, "How many tokens to add."] = 100
    do_sample: Annotated[bool | None, "Draw each token. This is the default unless there are beams."] = None
    temperature: Annotated[float, "Below 1 sharpens the draws, and 0 takes the likeliest token."] = 1.0
    top_k: Annotated[int, "Draw among this many of the likeliest tokens."] = 40
    top_p: Annotated[float, "Draw among the likeliest tokens that sum to this probability."] = 1.0
    num_beams: Beams = 1
    repetition_penalty: Annotated[float, "Above 1 discourages tokens that have already occurred."] = 1.0
    warm_up: Annotated[str, "Text to read first, which helps XLNet with a short prompt."] = ""
    stop_at_eos: Annotated[bool, "Stop at the end-of-sequence token."] = False
    stream: Annotated[bool, "Show the text on standard error as it comes."] = False
    seed: Annotated[int, "The seed of the draws."] = 0


@job(GenerateOptions)
@with_bf16
def generate_text(options: GenerateOptions) -> Results:
    """Continue a prompt. It samples unless there are beams or the temperature is 0."""
    if options.num_beams > MAX_BEAMS:
        raise ValueError(f"--num-beams is {options.num_beams:,}, and the limit is {MAX_BEAMS:,}.")
    tokenizer, prompt = tokenizer_or_ids(options.model), options.prompt
    warm_up_ids, prompt_ids = tokenizer([options.warm_up, prompt], add_special_tokens=False, verbose=False)["input_ids"]
    if not prompt_ids:
        raise ValueError("The prompt is empty. The model needs at least one token to go on from.")
    if isinstance(tokenizer, BareIds):  # They may have come with commas or brackets.
        prompt = tokenizer.decode(prompt_ids)
    loaded = load_trained(AutoModelForCausalLM, options.model, int8=options.int8)
    check_context(loaded, len(warm_up_ids + prompt_ids))
    samples = (options.num_beams == 1 if options.do_sample is None else options.do_sample) and options.temperature != 0
    sampling = ["temperature"] * (options.temperature != 0) + ["top_k", "top_p"]
    if not samples:
        options.refuse("without sampling, which needs --do-sample and a temperature above 0", *sampling)
    passed = ["max_new_tokens", "num_beams", "repetition_penalty", *sampling * samples]
    settings: dict[str, Any] = {name: getattr(options, name) for name in passed} | {"do_sample": samples}
    if not options.stop_at_eos:  # In most corpora it only ends a line.
        settings["eos_token_id"] = None
    if options.stream:
        settings["streamer"] = _Streamer(tokenizer)
    set_seed(options.seed)
    ids = torch.tensor([warm_up_ids + prompt_ids], device=loaded.device)
    with torch.no_grad() if options.bf16 else torch.inference_mode():
        output = loaded.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    added = continuation(tokenizer, output[0].tolist(), ids.shape[1])
    return {"text": prompt + added, "continuation": added, "tokens": output.shape[1] - ids.shape[1]}


class _Streamer(BaseStreamer):
    """Prints tokens as they come. transformers' streamer decodes the whole line each time, which is quadratic."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.shown: list[int] = []
        self.pending: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.shown:  # The prompt comes first.
            self.shown = value[0, -STREAM_CONTEXT:].tolist()
            return
        self.pending += value.tolist()
        text = self._pending_text()
        if not text.endswith("\ufffd") or len(self.pending) >= STREAM_CONTEXT:  # Else a character lacks some bytes.
            print(printable(text), end="", file=sys.stderr, flush=True)
            self.shown, self.pending = (self.shown + self.pending)[-STREAM_CONTEXT:], []

    def end(self) -> None:
        print(printable(self._pending_text()), file=sys.stderr)

    def _pending_text(self) -> str:
        return continuation(self.tokenizer, self.shown + self.pending, len(self.shown))


@dataclass
class FillOptions(ModelOptions, PrecisionOptions):
    text: Annotated[str, "A text in which each blank is _ or <mask>."]
    _: KW_ONLY
    top_k: Annotated[int, "How many fillings to return."] = 5
    num_beams: Beams = 20


@job(FillOptions)
@with_bf16
def fill_text(options: FillOptions) -> Results:
    """Fill the blanks of a text jointly with XLNet."""
    tokenizer = text_tokenizer(options.model, "fill")
    loaded = load_trained(AutoModelForCausalLM, options.model, int8=options.int8)
    fillings = fill_blanks(loaded, tokenizer, options.text, options.top_k, options.num_beams)
    return {"fillings": [asdict(filling) for filling in fillings]}


@dataclass(kw_only=True)
class ScoreOptions(ModelOptions, EncodingOptions, PrecisionOptions):
    text: Annotated[list[str] | None, "The texts to score, or ids for a model without a tokenizer."] = None
    file: Annotated[PathLike | None, "In place of them, a file with a text on each line, or FASTA."] = None
    batch_size: BatchSize = 16
    bidirectional: Annotated[bool, "With XLNet, score each token given all the others, and list these scores."] = False


@job(ScoreOptions)
@with_bf16
def score_texts(options: ScoreOptions) -> Results:
    """The log-probability of each text, or of each line of a file."""
    if (options.text is None) == (options.file is None):
        raise ValueError("Pass either --text or --file.")
    if not options.file:
        options.refuse("without --file", "encoding")
    file, headers = File(Path(str(options.file)), options.encoding), None
    texts = options.text or list(file.filled_lines())
    if options.file and is_fasta(file.format, texts):
        records = list(fasta_records(texts))
        headers, texts = [header for header, _ in records], [sequence for _, sequence in records]
    if not texts:
        raise ValueError(f"{options.file} is empty: it holds no text.")
    loaded = load_trained(AutoModelForCausalLM, options.model, int8=options.int8)
    scores = score(loaded, tokenizer_or_ids(options.model), texts, options.batch_size, options.bidirectional)
    rows = [
        {
            "text": line,
            "log_prob": s.log_prob,
            "tokens": s.tokens,
            "perplexity": math.exp(-s.log_prob / s.tokens) if s.tokens else math.nan,
            "unknown": s.unknown,
            **({"token_log_probs": s.token_log_probs} if options.bidirectional else {}),
        }
        for line, s in zip(texts, scores, strict=True)
    ]
    return {"scores": [{"name": name} | row for name, row in zip(headers, rows, strict=True)] if headers else rows}
