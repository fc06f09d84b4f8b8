"""Times us against stock XLNet on a CUDA GPU, in bfloat16. Run `pytest -m gpu` first.

The parts are in order of importance, and each stops taking new measurements after about three minutes. Each result is
printed and appended to `--output` as soon as it exists. `--rehearse` runs the same code at toy sizes on a CPU.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

REHEARSAL = "--rehearse" in sys.argv
if REHEARSAL:
    os.environ["TRITON_INTERPRET"] = "1"

import torch  # noqa: E402
import transformers  # noqa: E402
from measuring import TokenClock, hardware  # noqa: E402

import transformers_xl as xl  # noqa: E402
from transformers_xl.modeling.fast import plan  # noqa: E402
from transformers_xl.modeling.fast.blocked_attention import blocked_attention  # noqa: E402
from transformers_xl.modeling.fast.triton_attention import triton_attention  # noqa: E402

DEVICE, ROUNDS = ("cpu", 1) if REHEARSAL else ("cuda", 7)
SECONDS_PER_PART = 120
"""A part starts no measurement after this, which leaves a minute for the last one."""
BASE = {"d_model": 768, "n_head": 12, "d_inner": 3072, "n_layer": 12}
TOY = {"d_model": 32, "d_embed": 32, "n_head": 2, "d_inner": 32, "n_layer": 1, "vocab_size": 1000} if REHEARSAL else {}
SHAPES = [(2, 16)] if REHEARSAL else [(32, 128), (16, 512), (1, 4096)]
KERNELS = {"default": plan.fastest_attention, "blocked": blocked_attention, "triton": triton_attention}
Results = Iterator[tuple[str, dict[str, float]]]


def pair_inputs(batch: int, length: int) -> dict[str, Any]:
    positions = torch.arange(length, device=DEVICE).repeat(batch, 1)
    return {
        "input_ids": torch.randint(9, 1000, (batch, length), device=DEVICE),
        "token_type_ids": (positions >= length // 2).long(),
        "attention_mask": (positions >= 3 * torch.arange(batch, device=DEVICE)[:, None]).long(),
        "labels": torch.arange(batch, device=DEVICE) % 2,
    }


def milliseconds(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Medians of runs in alternation, after one warm-up each. A run that is out of memory gives NaN."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            started = time.perf_counter()
            try:
                run()
                torch.get_device_module(DEVICE).synchronize()
                times[name].append(1000 * (time.perf_counter() - started))
            except torch.OutOfMemoryError:
                times[name].append(float("nan"))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def autocast() -> torch.autocast:
    """Stock XLNet does not run with bfloat16 weights, and Triton's interpreter has no bfloat16."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=not REHEARSAL)


def step(model: Any, inputs: dict[str, Any], training: bool, kernel: str = "default") -> None:
    plan.fastest_attention = KERNELS[kernel]
    with torch.set_grad_enabled(training), autocast():
        loss = model.train(training)(**inputs).loss
    if training:
        loss.backward()
        model.zero_grad()


def xlnet(library: Any, name: str = "XLNetForSequenceClassification") -> Any:
    return getattr(library, name)(library.XLNetConfig(**BASE | TOY, mem_len=None)).to(DEVICE)


def classify(contestants: dict[str, tuple[Any, str]], shapes: list[tuple[int, int]]) -> Results:
    for batch, length in shapes:
        inputs = pair_inputs(batch, length)
        for training in (True, False):
            runs = {
                name: partial(step, model, inputs, training, kernel) for name, (model, kernel) in contestants.items()
            }
            yield f"{batch} x {length}, {'forward and backward' if training else 'inference'}", milliseconds(runs)


def against_stock() -> Results:
    yield from classify({"ours": (xlnet(xl), "default"), "stock": (xlnet(transformers), "default")}, SHAPES)


def generation() -> Results:
    prompt = pair_inputs(1, 8 if REHEARSAL else 512)["input_ids"]

    def per_token(model: Any, **options: object) -> float:
        clock = TokenClock()
        options |= {
            "max_new_tokens": 4 if REHEARSAL else 100,
            "do_sample": False,
            "eos_token_id": -1,
            "pad_token_id": 0,
        }
        with autocast():
            model.eval().generate(prompt, logits_processor=transformers.LogitsProcessorList([clock]), **options)
        return 1000 * statistics.median(later - earlier for earlier, later in pairwise(clock.times))

    def ours(model: Any) -> dict[str, float]:
        return {"ours": per_token(model), "CUDA graph": per_token(model, cache_implementation="static")}

    stock = {"stock": per_token(xlnet(transformers, "XLNetLMHeadModel"))}
    yield "XLNet-base after 512 tokens, per token", ours(xlnet(xl, "XLNetLMHeadModel")) | stock
    with torch.device(DEVICE):
        large = xl.TransfoXLLMHeadModel(xl.TransfoXLConfig(**TOY, mem_len=8 if REHEARSAL else 1600))
    yield "Transformer-XL large, per token", ours(large)


def kernels() -> Results:
    model = xlnet(xl)
    yield from classify({kernel: (model, kernel) for kernel in ("blocked", "triton")}, SHAPES)


def against_compiled(shape: tuple[int, int]) -> Results:
    """Layer by layer, which compiles once for all of them."""
    stock = xlnet(transformers)
    for layer in stock.transformer.layer:
        layer.compile(backend="eager" if REHEARSAL else "inductor", dynamic=False)
    yield from classify({"ours": (xlnet(xl), "default"), "stock, compiled": (stock, "default")}, [shape])


def transfo_xl() -> Results:
    sizes = {"d_model": 512, "d_embed": 512, "n_head": 8, "d_inner": 2048, "n_layer": 16, "mem_len": 192, "div_val": 1}
    batch, length = (2, 8) if REHEARSAL else (64, 192)
    with torch.device(DEVICE):
        model = xl.TransfoXLLMHeadModel(xl.TransfoXLConfig(**sizes | TOY, same_length=False))
    ids = (model.config.vocab_size ** torch.rand(batch, length, device=DEVICE)).long() - 1
    inputs = {"input_ids": ids, "labels": ids, "mems": model.init_mems(batch)}
    runs = {kernel: partial(step, model, inputs, True, kernel) for kernel in ("blocked", "triton")}
    yield f"Transformer-XL base, {batch} x {length}, forward and backward", milliseconds(runs)


PARTS: dict[str, Callable[[], Results]] = {
    "stock": against_stock,
    "generation": generation,
    "kernels": kernels,
    **{f"compiled-{shape[1]}": partial(against_compiled, shape) for shape in SHAPES},
    "transfo-xl": transfo_xl,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gpu-results.jsonl"))
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (REHEARSAL or torch.cuda.is_available()):
        parser.error("there is no CUDA device")
    setting = {"hardware": hardware(), "torch": torch.__version__, "transformers": transformers.__version__}
    for part in arguments.parts:
        torch.manual_seed(0)
        plan.fastest_attention, deadline = KERNELS["default"], time.monotonic() + SECONDS_PER_PART
        for work, times in PARTS[part]():
            line = json.dumps({"part": part, "work": work, "milliseconds": times, **setting})
            print(line, flush=True)
            with arguments.output.open("a", encoding="utf-8") as file:
                print(line, file=file)
            if time.monotonic() > deadline:
                print(f"{part}: out of time. Any further measurements of this part were skipped.", file=sys.stderr)
                break


if __name__ == "__main__":
    main()
