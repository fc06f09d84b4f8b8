"""The `generate`, `fill` and `score` jobs."""

import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TextStreamer, set_seed

from ..modeling.heads.generation import continuation
from ..reading.readers import read_plain_lines
from ..runs.loading import load_tokenizer, load_trained
from .infilling import fill_blanks
from .scoring import score


def generate_text(
    model: str | Path,
    prompt: str,
    *,
    max_new_tokens: int = 100,
    do_sample: bool | None = None,
    temperature: float = 1.0,
    top_k: int = 40,
    top_p: float = 1.0,
    num_beams: int = 1,
    repetition_penalty: float = 1.0,
    warm_up: str = "",
    stop_at_eos: bool = False,
    stream: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Continue a prompt. It samples unless there are beams or the temperature is 0."""
    tokenizer = load_tokenizer(model)
    warm_up_ids, prompt_ids = tokenizer([warm_up, prompt], add_special_tokens=False, verbose=False)["input_ids"]
    if not prompt_ids:
        raise ValueError("The prompt is empty. The model needs at least one token to go on from.")
    loaded = load_trained(AutoModelForCausalLM, model)
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, "do_sample": False}
    if (num_beams == 1 if do_sample is None else do_sample) and temperature != 0:
        options |= {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    if not stop_at_eos:  # In most corpora it only ends a line.
        options["eos_token_id"] = None
    if stream:
        options["streamer"] = _ProgressStreamer(tokenizer, skip_prompt=True)
    set_seed(seed)
    ids = torch.tensor([warm_up_ids + prompt_ids], device=loaded.device)
    output = loaded.generate(ids, attention_mask=torch.ones_like(ids), repetition_penalty=repetition_penalty, **options)
    added = continuation(tokenizer, output[0].tolist(), ids.shape[1])
    return {"text": prompt + added, "continuation": added, "tokens": output.shape[1] - ids.shape[1]}


class _ProgressStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(text, end="\n" if stream_end else "", file=sys.stderr, flush=True)


def fill_text(model: str | Path, text: str, *, top_k: int = 5, num_beams: int = 20) -> dict[str, Any]:
    """Fill the blanks of a text jointly with XLNet. A blank is _ or <mask>."""
    fillings = fill_blanks(load_trained(AutoModelForCausalLM, model), load_tokenizer(model), text, top_k, num_beams)
    return {"fillings": [asdict(filling) for filling in fillings]}


def score_texts(
    model: str | Path, *, text: list[str] | None = None, file: str | Path | None = None, batch_size: int = 16
) -> dict[str, Any]:
    """The log-probability of each text, or of each line of a file."""
    if (text is None) == (file is None):
        raise ValueError("Pass either --text or --file.")
    texts = text or [row["text"] for row in read_plain_lines(Path(str(file)))]
    if not texts:
        raise ValueError(f"{file} is empty: it holds no text.")
    scores = score(load_trained(AutoModelForCausalLM, model), load_tokenizer(model), texts, batch_size)
    rows = [
        {
            "text": line,
            "log_prob": s.log_prob,
            "tokens": s.tokens,
            "perplexity": math.exp(-s.log_prob / max(s.tokens, 1)),
        }
        for line, s in zip(texts, scores, strict=True)
    ]
    return {"scores": rows}
