"""Every GPU check and timing in one run. It needs only torch, triton and transformers, and runs from a checkout.

`--rehearse` runs the same steps at toy sizes on a CPU, in Triton's interpreter; its times mean nothing.
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

REHEARSAL = "--rehearse" in sys.argv
if REHEARSAL:
    os.environ["TRITON_INTERPRET"] = "1"
# The model code alone, since the package's front door needs more libraries.
sys.path.insert(0, str(Path(__file__).parent.parent))

import torch  # noqa: E402
import transformers  # noqa: E402
from measuring import hardware, markdown  # noqa: E402

xlnet, transfo_xl = (importlib.import_module(f"modeling.heads_{name}") for name in ("xlnet", "transfo_xl"))
Memory = importlib.import_module("modeling.memory").Memory
DEVICE = "cpu" if REHEARSAL else "cuda"
HALF = torch.float32 if REHEARSAL else torch.bfloat16
BASE = (
    {"d_model": 32, "n_head": 2, "d_inner": 32, "n_layer": 1}
    if REHEARSAL
    else {"d_model": 768, "n_head": 12, "d_inner": 3072, "n_layer": 12}
)


def pair_inputs(batch: int, length: int) -> dict[str, Any]:
    positions = torch.arange(length, device=DEVICE).repeat(batch, 1)
    return {
        "input_ids": torch.randint(9, 1000, (batch, length), device=DEVICE),
        "token_type_ids": (positions >= length // 2).long(),
        "attention_mask": (positions < length - 3 * torch.arange(batch, device=DEVICE)[:, None]).long(),
    }


def check_cores() -> None:
    """Both tuned cores against the naive one, in outputs and gradients, with every kind of mask."""
    length = 19 if REHEARSAL else 203
    small = {
        "vocab_size": 1000,
        "d_model": 128,
        "n_head": 2,
        "d_inner": 128,
        "n_layer": 1,
        "mem_len": 70,
        "dropout": 0.0,
    }
    inputs = pair_inputs(2, length) | {"mems": [torch.randn(70, 2, 128, device=DEVICE)]}
    order = {"perm_mask": torch.rand(2, length, length, device=DEVICE) < 0.5, "input_q": inputs["token_type_ids"]}
    causal = {name: inputs[name] for name in ("input_ids", "attention_mask", "mems")}
    cases = [
        (xlnet.XLNetModel(xlnet.XLNetConfig(**small, bi_data=True, initializer_range=0.1)), inputs | order),
        (
            transfo_xl.TransfoXLModel(transfo_xl.TransfoXLConfig(**small, d_embed=128, init_std=0.1, clamp_len=50)),
            causal,
        ),
    ]
    for model, case in cases:
        results = {}
        for core, dtype in [(core, dtype) for core in ("eager", "sdpa", "triton") for dtype in {torch.float32, HALF}]:
            model.to(DEVICE).set_attn_implementation(core)
            model.zero_grad()
            with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
                output = model(**case).last_hidden_state
            output.float().sin().mean().backward()
            gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
            results[core, dtype] = output.detach().float(), gradients
        for (core, dtype), result in results.items():
            errors = [
                float((a - b).norm() / b.norm()) for a, b in zip(result, results["eager", torch.float32], strict=True)
            ]
            print(f"{type(model).__name__}, {core}, {dtype}: relative error of outputs and gradients {errors}")
            assert max(errors) < (1e-4 if dtype == torch.float32 else 5e-2)


@torch.no_grad()
def check_decoding_graph() -> None:
    """Capture a decoding step, which fails on any host synchronisation, and compare its replays with plain calls."""
    config = transfo_xl.TransfoXLConfig(vocab_size=1000, cutoffs=[100], d_embed=BASE["d_model"], mem_len=64, **BASE)
    model = transfo_xl.TransfoXLLMHeadModel(config).to(DEVICE).eval()
    token, states = torch.ones(2, 1, dtype=torch.long, device=DEVICE), torch.stack(list(model.init_mems(2)))
    expected = model(token, mems=Memory(states.clone().unbind()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(token, mems=Memory(states.unbind()))
        states.copy_(torch.stack(list(output.mems)))
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(output.logits, expected.logits, atol=1e-4, rtol=0)
        token.copy_(expected.logits.argmax(dim=-1))
        expected = model(token, mems=expected.mems)
    print("A decoding step replays from a CUDA graph.")


def medians(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Alternate the runs. The first round warms up, and one that runs out of memory is reported as NaN."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(2 if REHEARSAL else 8):
        for name, run in runs.items():
            started = time.perf_counter()
            try:
                run()
                if not REHEARSAL:
                    torch.cuda.synchronize()
                times[name].append(time.perf_counter() - started)
            except torch.OutOfMemoryError:
                times[name].append(float("nan"))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def step(model: Any, inputs: dict[str, Any], training: bool) -> None:
    with torch.set_grad_enabled(training):
        output = model.train(training)(**inputs)
    if training:
        output[0].float().mean().backward()
        model.zero_grad()


def time_xlnet() -> None:
    stock = transformers.XLNetModel(transformers.XLNetConfig(**BASE))
    models = {"stock": stock}
    for core in ("sdpa", "triton"):
        models[core] = xlnet.XLNetModel(xlnet.XLNetConfig(**BASE, attn_implementation=core))
        models[core].load_state_dict(stock.state_dict())
    rows = []
    for batch, length, target in [(2, 16, 0)] if REHEARSAL else [(16, 512, 3), (1, 4096, 8)]:
        for training in (False, True):
            inputs = pair_inputs(batch, length)
            # Autocast, because stock XLNet does not run with bfloat16 weights.
            with torch.autocast(DEVICE, HALF, enabled=not REHEARSAL, cache_enabled=False):
                times = medians(
                    {name: partial(step, model.to(DEVICE), inputs, training) for name, model in models.items()}
                )
            ratios = [f"{times['stock'] / times[core]:.1f}x" for core in ("sdpa", "triton")]
            rows.append(
                [
                    f"{batch} x {length}",
                    "training" if training else "inference",
                    f"{1000 * times['stock']:.1f}",
                    *ratios,
                    f"{target}x",
                ]
            )
    print(markdown(["XLNet-base", "Work", "Stock, ms", "Default core", "Triton", "Target"], rows))


def time_transfo_xl() -> None:
    """The model for which NVIDIA reports 60,000 tokens/s on an A100."""
    sizes = {"d_model": 512, "d_embed": 512, "n_head": 8, "d_inner": 2048, "n_layer": 16, "mem_len": 192, "div_val": 1}
    batch, length = (2, 8) if REHEARSAL else (64, 192)
    sizes |= BASE | {"d_embed": BASE["d_model"], "vocab_size": 1000} if REHEARSAL else {}
    for core in ("sdpa", "triton"):
        config = transfo_xl.TransfoXLConfig(**sizes, same_length=False, attn_implementation=core)
        model = transfo_xl.TransfoXLLMHeadModel(config).to(DEVICE)
        ids = (config.vocab_size ** torch.rand(batch, length, device=DEVICE)).long() - 1
        inputs = {"input_ids": ids, "labels": ids, "mems": model.init_mems(batch)}
        with torch.autocast(DEVICE, HALF, enabled=not REHEARSAL, cache_enabled=False):
            seconds = medians({core: partial(step, model, inputs, True)})[core]
        print(f"Transformer-XL base, forward and backward, {core}: {ids.numel() / seconds:,.0f} tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.parse_args()
    if not (REHEARSAL or torch.cuda.is_available()):
        parser.error("there is no CUDA device")
    torch.manual_seed(0)
    print(hardware(), "torch", torch.__version__, "transformers", transformers.__version__)
    check_cores()
    time_xlnet()
    time_transfo_xl()
    if not REHEARSAL:
        check_decoding_graph()
