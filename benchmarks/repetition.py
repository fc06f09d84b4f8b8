"""Why a long sample repeats itself: the way of sampling, the length of the memory, or a fault of the cache?"""

import argparse
from pathlib import Path
from typing import Any

import torch
from experiment import DEVICE, finish
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl

ROWS, PROMPT, WINDOW, COMPARED = 16, 8, 100, 200


def variety(ids: torch.Tensor) -> dict[str, float]:
    """The different words among `WINDOW` in a row: in the first and the last quarter, and in the poorest window."""
    windows = ids.unfold(1, WINDOW, WINDOW).sort().values
    counts = 1 + (windows.diff() != 0).sum(dim=-1).float()
    first, *_, last = counts.chunk(4, dim=1)
    return {"start": first.mean().item(), "end": last.mean().item(), "poorest": counts.min().item()}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=Path, default=Path("runs"), help="where the results go")
    options.add_argument("--model", required=True)
    options.add_argument("--file", required=True, help="held-out text, for the prompts and as the yardstick")
    options.add_argument("--tokens", type=int, default=4000)
    arguments = options.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(DEVICE)
    text = torch.tensor(xl.Corpus.from_file(arguments.file, tokenizer)[: ROWS * arguments.tokens]).view(ROWS, -1)

    def sample(count: int, **settings: Any) -> Any:
        torch.manual_seed(0)
        prompts = text[:, :PROMPT].to(DEVICE)
        fixed = {"do_sample": True, "eos_token_id": None, "return_dict_in_generate": True}
        return model.generate(prompts, max_new_tokens=count, **fixed, **settings)

    known_words = {"suppress_tokens": [tokenizer.unk_token_id]}
    ways = {
        "all words": {"top_k": 0},
        "all words, four times the memory": {"top_k": 0, "mem_len": 4 * model.config.mem_len},
        "all but <unk>": {"top_k": 0, **known_words},
        "top 40": {"top_k": 40},
        "top 40 without <unk>": {"top_k": 40, **known_words},
    }
    results: dict[str, Any] = {"real text": variety(text)}
    for name, settings in ways.items():
        ids = sample(arguments.tokens, **settings).sequences[:, PROMPT:]
        results[name] = variety(ids) | {"last words": tokenizer.decode(ids[0, -40:])}

    cached = sample(COMPARED, top_k=0, output_logits=True)
    mems, largest = None, 0.0
    with torch.no_grad():
        for ids, logits in zip(cached.sequences.split([PROMPT] + [1] * COMPARED, dim=1), cached.logits, strict=False):
            output = model(ids, mems=mems)
            mems = [state.clone() for state in output.mems]  # A plain list has no cached keys.
            largest = max(largest, (output.logits[:, -1] - logits).abs().max().item())
    finish(arguments.runs, "repetition", results | {"largest difference from uncached logits": largest})


if __name__ == "__main__":
    main()
