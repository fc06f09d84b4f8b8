"""Times us and the peers in alternation, on the same weights and inputs, and prints the tables of
docs/performance.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from measuring import hardware, markdown
from workloads import WORKLOADS, Data, Workload

import transformers_xl as xl
from transformers_xl.modeling.processor import linear

TOLERANCE = 1e-4
LOWER_PRECISION = ("bfloat16", "int8")


def product_rate() -> float:
    """The best float32 rate, in FLOP/s, that either matrix library reaches here."""
    rows, weight, best = torch.randn(2048, 1024), torch.randn(2048, 1024), float("inf")
    with torch.no_grad():
        for product in (linear, torch.nn.functional.linear) * 8:
            started = time.perf_counter()
            product(rows, weight)
            best = min(best, time.perf_counter() - started)
    return 2 * 2048 * 1024 * 2048 / best


def prepare(workload: Workload, layers: int, data: Data, folder: Path) -> None:
    torch.manual_seed(0)
    config = (xl.XLNetConfig if workload.is_xlnet else xl.TransfoXLConfig)(**workload.config, n_layer=layers)
    getattr(xl, workload.model_class)(config).save_pretrained(folder)
    work = {name: getattr(workload, name) for name in ("model_class", "kind", "carries_memory")}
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


def measure(workload: Workload, arguments: argparse.Namespace) -> dict[str, Any]:
    layers = arguments.layers or workload.layers
    compiled = ["compiled"] * (workload.is_xlnet and not arguments.no_compile)
    variants = ["ours", "plain", "peer", *compiled, *workload.also]
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, processes = Path(name), {}
        prepare(workload, layers, Data(arguments.mrpc_dir, arguments.tokenizer), folder)
        for variant in variants:
            python = arguments.transformers4_python if variant == "peer" and not workload.is_xlnet else sys.executable
            command = [python, str(Path(__file__).with_name("contestant.py")), name, variant]
            processes[variant] = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        for process in processes.values():
            ask(process, "output")
            ask(process, "run")  # Compilation and caches.
        errors = {
            v: float((torch.load(folder / f"{v}.pt") - torch.load(folder / "peer.pt")).abs().max()) for v in variants
        }
        if not all(error <= TOLERANCE for variant, error in errors.items() if variant not in LOWER_PRECISION):
            raise RuntimeError(f"The outputs of {workload.title} disagree: {errors}")
        rounds = [
            {variant: ask(process, "run") for variant, process in processes.items()} for _ in range(arguments.rounds)
        ]
        return {
            "layers": layers,
            "errors": errors,
            "times": {variant: [times[variant] for times in rounds] for variant in variants},
            "memory": {variant: ask(process, "memory") for variant, process in processes.items()},
            "profile": None if workload.kind == "generation" else ask(processes["ours"], "profile"),
        }


def report(results: dict[str, Any], rate: float) -> str:
    speeds, details, precisions = [], [], []
    for name, result in results.items():
        workload, memory, profile = WORKLOADS[name], result["memory"], result["profile"]
        median = {variant: statistics.median(times) for variant, times in result["times"].items()}
        shown = {v: f"{1000 * median[v]:,.0f} ± {500 * (max(t) - min(t)):,.0f}" for v, t in result["times"].items()}
        ratios = [
            f"{median[a] / median[b]:.1f}x" if a in median else ""
            for a, b in (("peer", "ours"), ("compiled", "ours"), ("peer", "plain"))
        ]
        speeds.append(
            [
                workload.title,
                result["layers"],
                shown["ours"],
                shown["peer"],
                f"**{ratios[0]}**",
                f"{workload.target}x",
                *ratios[1:],
            ]
        )
        shares = [
            f"{profile['shares'].get(part, 0):.0%}" if profile else ""
            for part in ("dense products", "attention products", "dropout draws", "optimizer", "other")
        ]
        busy = (
            [f"{profile['flops'] / median['ours'] / rate:.0%}", f"{median['peer'] * rate / profile['flops']:.1f}x"]
            if profile
            else ["", ""]
        )
        details.append(
            [name, f"{memory['ours']:,.0f} / {memory['peer']:,.0f}", f"{result['errors']['ours']:.0e}", *busy, *shares]
        )
        precisions += [
            [workload.title, v, shown[v], f"{median['peer'] / median[v]:.1f}x", f"{result['errors'][v]:.2f}"]
            for v in workload.also
        ]
    return "\n\n".join(
        [
            f"{hardware()}; matrix products reach {rate / 1e9:.0f} GFLOP/s.",
            markdown(
                ["Work", "Layers", "Ours, ms", "Peer, ms", "Ratio", "Target", "Against compiled", "Without oneDNN"],
                speeds,
            ),
            markdown(
                [
                    "Work",
                    "Extra peak MiB, ours / peer",
                    "Difference",
                    "Share of rate",
                    "Ceiling",
                    "Dense",
                    "Attention",
                    "Draws",
                    "Optimizer",
                    "Other",
                ],
                details,
            ),
            markdown(["Work", "Precision", "Ours, ms", "Against the float32 peer", "Largest difference"], precisions),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--transformers4-python", default=".venv-transformers4/bin/python")
    parser.add_argument("--mrpc-dir", type=Path, help="by default MRPC comes from the Hub")
    parser.add_argument("--tokenizer", default="xlnet/xlnet-base-cased")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, help="the same depth for every workload")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer")
    arguments = parser.parse_args()
    rate, results = product_rate(), {}
    for name in arguments.workloads:
        results[name] = measure(WORKLOADS[name], arguments)
        print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    print(report(results, max(rate, product_rate())))


if __name__ == "__main__":
    main()
