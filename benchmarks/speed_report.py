"""The tables of docs/performance.md, from the measurements of `speed.py`."""

import statistics
from typing import Any

from measuring import hardware, markdown
from profiling import PARTS
from workloads import WORKLOADS


def report(results: dict[str, Any]) -> str:
    rates = {unit: max(result["rates"][unit] for result in results.values()) for unit in ("operations", "bytes")}
    speed = ["Work", "Layers", "Ours, ms", "Peer, ms", "Ratio", "Target", "Against compiled", "Plain products"]
    limits = ["Work", "Bound by", "Share of rate", "Ceiling", *PARTS]
    memory = ["Work", "Ours, MiB", "Peer, MiB", "Compiled, MiB", "Largest difference"]
    precision = ["Work", "Precision", "Ours, ms", "Against the float32 peer", "Largest difference"]
    return "\n\n".join(
        [
            f"{hardware()}: {rates['operations'] / 1e9:.0f} GFLOP/s, {rates['bytes'] / 1e9:.0f} GB/s.",
            markdown(speed, [_speed(name, result) for name, result in results.items()]),
            markdown(limits, [_limits(name, result, rates) for name, result in results.items()]),
            markdown(memory, [_memory(name, result) for name, result in results.items()]),
            markdown(precision, [row for name, result in results.items() for row in _precisions(name, result)]),
        ]
    )


def _time(result: dict[str, Any], variant: str) -> str:
    times = result["times"][variant]
    return f"{1000 * statistics.median(times):,.0f} ± {500 * (max(times) - min(times)):,.0f}"


def _ratio(result: dict[str, Any], slower: str, faster: str) -> str:
    times = result["times"]
    return f"{statistics.median(times[slower]) / statistics.median(times[faster]):.1f}x" if slower in times else ""


def _speed(name: str, result: dict[str, Any]) -> list[object]:
    workload = WORKLOADS[name]
    times = _time(result, "ours"), _time(result, "peer")
    against_peer = f"**{_ratio(result, 'peer', 'ours')}**", f"{workload.target}x" if workload.target else ""
    others = _ratio(result, "compiled", "ours"), _ratio(result, "peer", "plain")
    return [workload.title, result["layers"], *times, *against_peer, *others]


def _limits(name: str, result: dict[str, Any], rates: dict[str, float]) -> list[object]:
    profile, unit = result["profile"], "bytes" if WORKLOADS[name].kind == "generation" else "operations"
    least = profile[unit] / rates[unit]
    ours, peer = (statistics.median(result["times"][variant]) for variant in ("ours", "peer"))
    work = f"{profile[unit] / 1e9:,.2f} GB" if unit == "bytes" else f"{profile[unit] / 1e9:,.0f} GFLOP"
    return [name, work, f"{least / ours:.0%}", f"{peer / least:.1f}x", *(f"{profile['shares'][p]:.0%}" for p in PARTS)]


def _memory(name: str, result: dict[str, Any]) -> list[object]:
    peaks = (f"{result['memory'][v]:,.0f}" if v in result["memory"] else "" for v in ("ours", "peer", "compiled"))
    return [name, *peaks, f"{result['errors']['ours']:.0e}"]


def _precisions(name: str, result: dict[str, Any]) -> list[list[object]]:
    workload = WORKLOADS[name]
    return [
        [
            workload.title,
            variant,
            _time(result, variant),
            _ratio(result, "peer", variant),
            f"{result['errors'][variant]:.2f}",
        ]
        for variant in workload.also
    ]
