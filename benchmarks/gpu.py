"""Every GPU check and timing in one run.

`--rehearse` runs the same steps at toy sizes on a CPU, in Triton's interpreter; its times mean nothing.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

REHEARSAL = "--rehearse" in sys.argv
if REHEARSAL:
    os.environ["TRITON_INTERPRET"] = "1"

import torch  # noqa: E402
import transformers  # noqa: E402
from measuring import hardware, markdown  # noqa: E402

import transformers_xl as xl  # noqa: E402
from transformers_xl.modeling.fast.attention import ATTENTION_KERNELS  # noqa: E402
from transformers_xl.modeling.fast.blocked_attention import blocked_attention  # noqa: E402

# The default core chooses between two others. Here each of those is checked and timed alone.
CORES = {"eager": ATTENTION_KERNELS["eager"], "blocked": blocked_attention, "triton": ATTENTION_KERNELS["triton"]}
DEFAULT_CORE = ATTENTION_KERNELS["sdpa"]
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


def use_core(name: str) -> None:
    ATTENTION_KERNELS["sdpa"] = CORES.get(name, DEFAULT_CORE)


def check_cores() -> None:
    """Both tuned cores against the naive one, in outputs and gradients, with every kind of mask.

    Lengths that are multiples of 8 take other paths through PyTorch's kernels than odd ones.
    """
    small = {"vocab_size": 1000, "d_model": 128, "n_head": 2, "d_inner": 128, "n_layer": 1, "dropout": 0.0}
    causal = small | {"d_embed": 128, "init_std": 0.1, "clamp_len": 50}
    for length, mem_len in [(19, 7)] if REHEARSAL else [(203, 70), (128, 64)]:
        inputs = pair_inputs(2, length) | {"mems": [torch.randn(mem_len, 2, 128, device=DEVICE)]}
        order = {"perm_mask": torch.rand(2, length, length, device=DEVICE) < 0.5, "input_q": inputs["token_type_ids"]}
        plain = {name: inputs[name] for name in ("input_ids", "mems")}
        packed = plain | {"resets": torch.rand(2, length, device=DEVICE) < 0.05}
        cases = {
            "two streams": (xl.XLNetConfig(**small, bi_data=True, initializer_range=0.1), inputs | order),
            "no mask": (xl.XLNetConfig(**small, initializer_range=0.1), plain),
            "window": (xl.TransfoXLConfig(**causal, mem_len=mem_len), plain),
            "resets": (xl.TransfoXLConfig(**causal, mem_len=mem_len, zero_init_mems=False), packed),
            "resets to zeros": (xl.TransfoXLConfig(**causal, mem_len=mem_len), packed),
        }
        for name, (config, case) in cases.items():
            check_case(f"{name}, {length} + {mem_len}", transformers.AutoModel.from_config(config).to(DEVICE), case)
    use_core("default")


def check_case(name: str, model: Any, inputs: dict[str, Any]) -> None:
    results, weights = {}, torch.randn(*inputs["input_ids"].shape, model.config.d_model, device=DEVICE)
    for core, dtype in [(core, dtype) for core in CORES for dtype in dict.fromkeys([torch.float32, HALF])]:
        use_core(core)
        model.zero_grad()
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            output = model.eval()(**inputs).last_hidden_state
            with torch.no_grad():
                cached = model(**inputs).last_hidden_state
        (output * weights).sum().backward()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        results[core, dtype] = output.detach().float(), cached.float(), gradients
    for (core, dtype), result in results.items():
        error = max(
            float((a - b).norm() / b.norm()) for a, b in zip(result, results["eager", torch.float32], strict=True)
        )
        print(f"{name}, {core}, {dtype}: relative error of outputs and gradients {error:.0e}")
        assert error < (1e-4 if dtype == torch.float32 else 5e-2)


def generate(model: Any, prompt: dict[str, Any], tokens: int, **options: Any) -> Any:
    return model.generate(
        **prompt, max_new_tokens=tokens, do_sample=False, eos_token_id=None, pad_token_id=0, **options
    )


def check_decoding() -> None:
    """The captured step against plain calls: with a full memory, one that fills, and one without a limit."""
    small = {"vocab_size": 1000, "d_model": 128, "n_head": 2, "d_inner": 128, "n_layer": 2}
    causal = small | {"d_embed": 128, "cutoffs": [100], "init_std": 0.1, "mem_len": 64}
    configs = [xl.TransfoXLConfig(**causal, zero_init_mems=zeros) for zeros in (True, False)]
    for config in (*configs, xl.XLNetConfig(**small, mem_len=None, initializer_range=0.1)):
        model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
        run = partial(generate, model, pair_inputs(2, 9), 4 if REHEARSAL else 300, return_dict_in_generate=True)
        plain, captured = (run(output_logits=True, cache_implementation=kind) for kind in (None, "static"))
        torch.testing.assert_close(captured.logits, plain.logits, atol=1e-4, rtol=0)
        following = (
            generate(model, {"input_ids": each.sequences[:, -1:]}, 3, mems=each.mems) for each in (plain, captured)
        )
        assert torch.equal(*following)
    print("A captured step decodes as a plain one.")


def medians(runs: dict[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """Alternate the runs. The first round warms up, and one that runs out of memory is reported as NaN."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(2 if REHEARSAL else 1 + rounds):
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


def step(model: Any, inputs: dict[str, Any], training: bool, core: str = "default") -> None:
    use_core(core)
    # Autocast, because stock XLNet does not run with bfloat16 weights.
    with torch.set_grad_enabled(training), torch.autocast(DEVICE, HALF, enabled=not REHEARSAL):
        output = model.train(training)(**inputs)
    if training:
        output[0].float().mean().backward()
        model.zero_grad()


def time_xlnet() -> None:
    stock = transformers.XLNetModel(transformers.XLNetConfig(**BASE)).to(DEVICE)
    ours, rows, names = xl.XLNetModel(xl.XLNetConfig(**BASE)).to(DEVICE), [], ("default", "blocked", "triton")
    ours.load_state_dict(stock.state_dict())
    for batch, length in [(2, 16)] if REHEARSAL else [(32, 128), (16, 512), (1, 4096)]:
        for training in (False, True):
            inputs = pair_inputs(batch, length)
            runs = {core: partial(step, ours, inputs, training, core) for core in names}
            times = medians(runs | {"stock": partial(step, stock, inputs, training)})
            work = f"{batch} x {length}, {'forward and backward' if training else 'inference'}"
            ratios = [f"{times['stock'] / times[core]:.1f}x" for core in names]
            rows.append([work, f"{1000 * times['stock']:.1f}", f"{1000 * times['default']:.1f}", *ratios])
    print(markdown(["XLNet-base", "Stock, ms", "Ours, ms", "Ratio", "Blocked core alone", "Kernel alone"], rows))


def time_transfo_xl() -> None:
    """The model for which NVIDIA reports 60,000 tokens/s on an A100."""
    sizes = {"d_model": 512, "d_embed": 512, "n_head": 8, "d_inner": 2048, "n_layer": 16, "mem_len": 192, "div_val": 1}
    batch, length = (2, 8) if REHEARSAL else (64, 192)
    sizes |= BASE | {"d_embed": BASE["d_model"], "vocab_size": 1000} if REHEARSAL else {}
    with torch.device(DEVICE):
        model = xl.TransfoXLLMHeadModel(xl.TransfoXLConfig(**sizes, same_length=False))
    ids = (model.config.vocab_size ** torch.rand(batch, length, device=DEVICE)).long() - 1
    inputs = {"input_ids": ids, "labels": ids, "mems": model.init_mems(batch)}
    for core, seconds in medians(
        {core: partial(step, model, inputs, True, core) for core in ("blocked", "triton")}
    ).items():
        print(f"Transformer-XL base, forward and backward, {core}: {ids.numel() / seconds:,.0f} tokens/s")
    use_core("default")


def time_decoding() -> None:
    """Whole calls of `generate`, so the prompt and the capture are part of the time."""
    tokens, rows = 2 if REHEARSAL else 200, []
    small = BASE | {"d_embed": BASE["d_model"], "vocab_size": 1000, "mem_len": 8} if REHEARSAL else {}
    cases = {
        "Transformer-XL large, memory 1,600": (xl.TransfoXLConfig(**small), 8),
        "XLNet-base after 512 tokens": (xl.XLNetConfig(**BASE, mem_len=None), 8 if REHEARSAL else 512),
    }
    for name, (config, length) in cases.items():
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=HALF).eval()
        run = partial(generate, model, {"input_ids": pair_inputs(1, length)["input_ids"]}, tokens)
        times = medians({"plain": run, "captured": partial(run, cache_implementation="static")}, rounds=2)
        rows.append([name, *(f"{1000 * seconds / tokens:.1f}" for seconds in times.values())])
    print(markdown(["Generation", "Plain, ms a token", "Captured"], rows))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (check_cores, check_decoding, time_xlnet, time_transfo_xl, time_decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rehearse", action="store_true")
    chosen = parser.parse_args().parts
    if not (REHEARSAL or torch.cuda.is_available()):
        parser.error("there is no CUDA device")
    print(hardware(), "torch", torch.__version__, "transformers", transformers.__version__)
    for name in chosen:
        torch.manual_seed(0)
        parts[name]()
