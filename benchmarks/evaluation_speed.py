"""Evaluation with memory against a window that is recomputed for every token. Weights do not affect the time."""

import statistics
import time
from typing import Any

import torch
from experiment import DEVICE, finish, parser

import transformers_xl as xl

PAPER = {800: 363, 1800: 773, 2800: 1409, 3800: 1874}
SEGMENT = 128
SMALL = {"n_layer": 4, "d_model": 512, "d_inner": 2048}
FULL = {"n_layer": 24, "d_model": 1024, "d_head": 128, "d_inner": 3072}


def timed(model: Any, length: int, **options: Any) -> tuple[float, Any]:
    ids, started = torch.randint(256, (1, length), device=DEVICE), time.perf_counter()
    output = model(ids, **options)
    output.logits.sum().item()  # Waits for a GPU.
    return time.perf_counter() - started, output.mems


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__).parse_args()
    size = FULL if arguments.full else SMALL
    config = xl.TransfoXLConfig(vocab_size=256, div_val=1, n_head=8, d_embed=size["d_model"], same_length=False, **size)
    model, results = xl.TransfoXLLMHeadModel(config).to(DEVICE).eval(), {"size": size}
    for length, published in PAPER.items():
        mems, ratios = None, []
        for _ in range(4):
            window, _ = timed(model, length, mem_len=0, logits_to_keep=1)
            segment, mems = timed(model, SEGMENT, mem_len=length - SEGMENT, mems=mems)
            ratios.append(window / (segment / SEGMENT))
        results[str(length)] = {"speed_up": round(statistics.median(ratios[1:])), "paper": published}
    finish(arguments.runs, "evaluation-speed", results)


if __name__ == "__main__":
    main()
