"""The `generate`, `fill` and `score` jobs."""

import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed
from transformers.generation.streamers import BaseStreamer

from ..display import printable
from ..modeling.heads.generation import continuation
from ..reading.readers import read_plain_lines
from ..runs.loading import load_tokenizer, load_trained
from ..runs.precision import with_bf16
from ..runs.supported import refuse_unused
from .infilling import MAX_BEAMS, fill_blanks
from .scoring import check_context, score

DEFAULT_TOP_K = 40
STREAM_CONTEXT = 16
"""Tokens decoded along with each new one, which decide the space before it."""


@with_bf16
def generate_text(
    model: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 100,
    do_sample: bool | None = None,
    temperature: float = 1.0,
    top_k: int = DEFAULT_TOP_K,
    top_p: float = 1.0,
    num_beams: int = 1,
    repetition_penalty: float = 1.0,
    warm_up: str = "",
    stop_at_eos: bool = False,
    stream: bool = False,
    seed: int = 0,
    int8: bool = False,
    bf16: bool = False,
) -> dict[str, Any]:
    """Continue a prompt. It samples unless there are beams or the temperature is 0.

    Args:
        model: A model folder or Hub id.
        prompt: The text to continue.
        max_new_tokens: How many tokens to add.
        do_sample: Draw each token. This is the default unless there are beams.
        temperature: Below 1 sharpens the draws, and 0 takes the likeliest token.
        top_k: Draw among this many of the likeliest tokens.
        top_p: Draw among the likeliest tokens that sum to this probability.
        num_beams: The width of the beam search.
        repetition_penalty: Above 1 discourages tokens that have already occurred.
        warm_up: Text to read first, which helps XLNet with a short prompt.
        stop_at_eos: Stop at the end-of-sequence token.
        stream: Show the text on standard error as it comes.
        seed: The seed of the draws.
        int8: Multiply in 8-bit integers on the CPU: faster, and slightly less exact.
        bf16: Multiply in bfloat16, on a processor or GPU that has instructions for it.
    """
    if num_beams > MAX_BEAMS:
        raise ValueError(f"--num-beams is {num_beams:,}, and the limit is {MAX_BEAMS:,}.")
    tokenizer = load_tokenizer(model)
    warm_up_ids, prompt_ids = tokenizer([warm_up, prompt], add_special_tokens=False, verbose=False)["input_ids"]
    if not prompt_ids:
        raise ValueError("The prompt is empty. The model needs at least one token to go on from.")
    loaded = load_trained(AutoModelForCausalLM, model, int8=int8)
    check_context(loaded, len(warm_up_ids + prompt_ids))
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, "do_sample": False}
    if (num_beams == 1 if do_sample is None else do_sample) and temperature != 0:
        options |= {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    else:
        changed = {"temperature": temperature not in (0, 1), "top_k": top_k != DEFAULT_TOP_K, "top_p": top_p != 1}
        refuse_unused("without sampling, which needs --do-sample and a temperature above 0", **changed)
    if not stop_at_eos:  # In most corpora it only ends a line.
        options["eos_token_id"] = None
    if stream:
        options["streamer"] = _Streamer(tokenizer)
    set_seed(seed)
    ids = torch.tensor([warm_up_ids + prompt_ids], device=loaded.device)
    options |= {"attention_mask": torch.ones_like(ids), "repetition_penalty": repetition_penalty}
    with torch.no_grad() if bf16 else torch.inference_mode():
        output = loaded.generate(ids, **options)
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


def fill_text(
    model: str | Path, text: str, *, top_k: int = 5, num_beams: int = 20, int8: bool = False
) -> dict[str, Any]:
    """Fill the blanks of a text jointly with XLNet.

    Args:
        model: A model folder or Hub id.
        text: A text in which each blank is _ or <mask>.
        top_k: How many fillings to return.
        num_beams: The width of the beam search.
        int8: Multiply in 8-bit integers on the CPU: faster, and slightly less exact.
    """
    loaded = load_trained(AutoModelForCausalLM, model, int8=int8)
    fillings = fill_blanks(loaded, load_tokenizer(model), text, top_k, num_beams)
    return {"fillings": [asdict(filling) for filling in fillings]}


@with_bf16
def score_texts(
    model: str | Path,
    *,
    text: list[str] | None = None,
    file: str | Path | None = None,
    encoding: str | None = None,
    batch_size: int = 16,
    bidirectional: bool = False,
    int8: bool = False,
    bf16: bool = False,
) -> dict[str, Any]:
    """The log-probability of each text, or of each line of a file.

    Args:
        model: A model folder or Hub id.
        text: The texts to score.
        file: A file with one text on each line, in place of them.
        encoding: The file's encoding, such as cp1252. By default UTF-8.
        batch_size: Texts at a time, or fewer if they have more than 512 tokens.
        bidirectional: With XLNet, score each token given all the others of its text, and list these scores too.
        int8: Multiply in 8-bit integers on the CPU: faster, and slightly less exact.
        bf16: Multiply in bfloat16, on a processor or GPU that has instructions for it.
    """
    if (text is None) == (file is None):
        raise ValueError("Pass either --text or --file.")
    refuse_unused("without --file", encoding=None if file else encoding)
    texts = text or [row["text"] for row in read_plain_lines(Path(str(file)), encoding)]
    if not texts:
        raise ValueError(f"{file} is empty: it holds no text.")
    loaded = load_trained(AutoModelForCausalLM, model, int8=int8)
    scores = score(loaded, load_tokenizer(model), texts, batch_size, bidirectional)
    rows = [
        {
            "text": line,
            "log_prob": s.log_prob,
            "tokens": s.tokens,
            "perplexity": math.exp(-s.log_prob / s.tokens) if s.tokens else math.nan,
            "unknown": s.unknown,
            **({"token_log_probs": s.token_log_probs} if bidirectional else {}),
        }
        for line, s in zip(texts, scores, strict=True)
    ]
    return {"scores": rows}
