"""The tables of docs/performance.md, from the measurements of `speed.py`."""

import statistics
from typing import Any

from measuring import hardware, markdown
from profiling import PARTS
from workloads import WORKLOADS


def report(results: dict[str, Any]) -> str:
    rates = {unit: max(result["rates"][unit] for result in results.values()) for unit in ("operations", "bytes")}
    speed = [
        "Work",
        "Layers",
        "Ours, ms",
        "Peer, ms",
        "Ratio",
        "Against compiled",
        "Against the release",
        "Without kernels, against the release",
    ]
    limits = ["Work", "Bound by", "Share of rate", *PARTS]
    memory = ["Work", "Ours, MiB", "Peer, MiB", "Release, MiB", "Largest difference"]
    others = ["Work", "Variant", "ms", "Against ours in float32", "Against the peer", "Against the release's"]
    return "\n\n".join(
        [
            f"{hardware()}: {rates['operations'] / 1e9:.0f} GFLOP/s, {rates['bytes'] / 1e9:.0f} GB/s.",
            markdown(speed, [_speed(name, result) for name, result in results.items()]),
            markdown(limits, [_limits(name, result, rates) for name, result in results.items()]),
            markdown(memory, [_memory(name, result) for name, result in results.items()]),
            markdown(others, [row for name, result in results.items() for row in _others(name, result)]),
        ]
    )


def _time(result: dict[str, Any], variant: str) -> str:
    times = result["times"].get(variant)
    if not times:
        return ""
    digits = int(min(times) < 0.1)
    return f"{1000 * statistics.median(times):,.{digits}f} ± {500 * (max(times) - min(times)):,.{digits}f}"


def _ratio(result: dict[str, Any], slower: str, faster: str) -> str:
    times = result["times"]
    return (
        f"{statistics.median(times[slower]) / statistics.median(times[faster]):.2f}x"
        if {slower, faster} <= times.keys()
        else ""
    )


def _speed(name: str, result: dict[str, Any]) -> list[object]:
    ratios = (_ratio(result, other, "ours") for other in ("peer", "compiled", "release"))
    return [
        WORKLOADS[name].title,
        result["layers"],
        _time(result, "ours"),
        _time(result, "peer"),
        *ratios,
        _ratio(result, "release", "no-kernels"),
    ]


def _limits(name: str, result: dict[str, Any], rates: dict[str, float]) -> list[object]:
    profile, unit = result["profile"], "bytes" if WORKLOADS[name].kind == "generation" else "operations"
    share = profile[unit] / rates[unit] / statistics.median(result["times"]["ours"])
    work = f"{profile[unit] / 1e9:,.2f} GB" if unit == "bytes" else f"{profile[unit] / 1e9:,.0f} GFLOP"
    return [name, work, f"{share:.0%}", *(f"{profile['shares'][part]:.0%}" for part in PARTS)]


def _memory(name: str, result: dict[str, Any]) -> list[object]:
    peaks = (f"{result['memory'][v]:,.0f}" if v in result["memory"] else "" for v in ("ours", "peer", "release"))
    return [name, *peaks, f"{result['errors']['peer']:.0e}" if "peer" in result["errors"] else ""]


def _others(name: str, result: dict[str, Any]) -> list[list[object]]:
    return [
        [
            name,
            variant,
            _time(result, variant),
            *(_ratio(result, other, variant) for other in ("ours", "peer", f"release {variant}")),
        ]
        for variant in WORKLOADS[name].also
        if variant in result["times"]
    ]
