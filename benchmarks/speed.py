"""Times us, the peers and our last release in alternation, on the same weights and inputs, and prints tables."""

import argparse
import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from speed_report import draw, report
from workloads import WORKLOADS, Data, Workload

import transformers_xl as xl
from transformers_xl.modeling.fast.cpu_ops import linear

TOLERANCE = 1e-4
PRECISIONS = ("int8", "bfloat16")
INEXACT = (*PRECISIONS, "gpt2")
RELEASE = "28ec0ee"
OPPONENTS = ("release", "peer", "compiled", "no-kernels")


def machine_rates() -> dict[str, float]:
    """The best rates seen: float32 operations a second with either matrix library, and bytes read a second."""

    def best(run: Callable[[], Any]) -> float:
        return min(timeit.repeat(run, number=1, repeat=8))

    square, large = torch.randn(1536, 1536), torch.ones(2**26)
    with torch.no_grad():
        seconds = min(best(partial(product, square, square)) for product in (linear, torch.nn.functional.linear))
    return {"operations": 2 * len(square) ** 3 / seconds, "bytes": large.nbytes / best(large.sum)}


def prepare(workload: Workload, layers: int, data: Data, folder: Path) -> None:
    torch.manual_seed(0)
    config = (xl.XLNetConfig if workload.is_xlnet else xl.TransfoXLConfig)(**workload.config, n_layer=layers)
    getattr(xl, workload.model_class)(config).save_pretrained(folder)
    work = {name: getattr(workload, name) for name in ("model_class", "kind", "carries_memory", "new_tokens", "setup")}
    sizes = {"n_embd": config.d_model, "n_head": config.n_head, "n_inner": config.d_inner, "n_layer": layers}
    work["gpt2"] = sizes | {"vocab_size": config.vocab_size}
    work["batches"] = batches = workload.batches(data)
    if workload.carries_memory:
        work["mems"] = [
            torch.randn(config.mem_len, len(batches[0]["input_ids"]), config.d_model) for _ in range(layers)
        ]
    torch.save(work, folder / "work.pt")


def ask(process: Any, word: str) -> Any:
    print(word, file=process.stdin, flush=True)
    answer = process.stdout.readline()
    if not answer:
        raise RuntimeError(f"{process.args} failed.")
    return json.loads(answer)


def measure(workload: Workload, arguments: argparse.Namespace, release: str) -> dict[str, Any]:
    layers = arguments.layers or workload.layers
    variants = ["ours", *arguments.against, *(name for name in workload.also if name in arguments.also)]
    if "release" in variants:
        variants += [f"release {name}" for name in PRECISIONS if name in variants]
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, processes = Path(name), {}
        prepare(workload, layers, Data(arguments.mrpc_dir, arguments.tokenizer), folder)
        for variant in variants:
            is_old = variant in ("peer", "compiled") and not workload.is_xlnet
            python = arguments.transformers4_python if is_old else sys.executable
            command = [python, str(Path(__file__).with_name("contestant.py")), name, variant]
            environment = os.environ | ({"PYTHONPATH": release} if variant.startswith("release") else {})
            environment |= {"TRANSFORMERS_XL_NATIVE": "0"} if variant == "no-kernels" else {}
            processes[variant] = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
            )
        for process in processes.values():
            ask(process, "output")
            ask(process, "run")  # Compilation and caches.
        ours = torch.load(folder / "ours.pt")
        errors = {variant: float((torch.load(folder / f"{variant}.pt") - ours).abs().max()) for variant in variants}
        if not all(error <= TOLERANCE for variant, error in errors.items() if not variant.endswith(INEXACT)):
            raise RuntimeError(f"The outputs of {workload.title} disagree: {errors}")
        rounds = [
            {variant: ask(process, "run") for variant, process in processes.items()} for _ in range(arguments.rounds)
        ]
        return {
            "layers": layers,
            "errors": errors,
            "times": {variant: [times[variant] for times in rounds] for variant in variants},
            "memory": {variant: ask(process, "memory") for variant, process in processes.items()},
            "profile": ask(processes["ours"], "profile"),
            "rates": machine_rates(),
        }


def install_release(commit: str, folder: str) -> None:
    source = f"git+{Path(__file__).resolve().parent.parent.as_uri()}@{commit}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, source], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--transformers4-python", default=".venv-transformers4/bin/python")
    parser.add_argument("--mrpc-dir", type=Path, help="by default MRPC comes from the Hub")
    parser.add_argument("--tokenizer", default="xlnet/xlnet-base-cased")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, help="the same depth for every workload")
    parser.add_argument("--against", nargs="+", choices=OPPONENTS, default=OPPONENTS)
    has_bfloat16 = any(on for name, on in torch.cpu.get_capabilities().items() if "bf16" in name)
    variants = ["int8", "gpt2", "onnxruntime", "openvino", *["bfloat16"] * has_bfloat16]
    parser.add_argument("--also", nargs="*", default=variants, help="the further variants to run")
    parser.add_argument("--release", default=RELEASE, help="a commit of this package, or a folder it is installed in")
    parser.add_argument("--picture", type=Path, help="draw the ratios against the peer, as in docs/images/speed.png")
    arguments = parser.parse_args()
    if arguments.picture and "peer" not in arguments.against:
        parser.error("--picture needs the peer in --against")
    results = {}
    with TemporaryDirectory() as release:
        if Path(arguments.release, "transformers_xl").is_dir():
            release = arguments.release
        elif "release" in arguments.against:
            install_release(arguments.release, release)
        for name in arguments.workloads:
            results[name] = measure(WORKLOADS[name], arguments, release)
            print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    print(report(results))
    if arguments.picture:
        draw(results, arguments.picture)


if __name__ == "__main__":
    main()
