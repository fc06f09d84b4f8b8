"""The tables and the picture that `speed.py` makes of its measurements."""

import statistics
from pathlib import Path
from typing import Any

from experiment import panels
from measuring import hardware, markdown
from profiling import PARTS
from workloads import WORKLOADS

BARS = {"ours": {"label": "Ours in float32", "color": "C0"}, "int8": {"label": "Ours in int8", "color": "C1"}}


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


def draw(results: dict[str, Any], path: Path) -> None:
    """One bar for each workload in float32, and one more where int8 ran."""
    figure, (panel,) = panels(1)
    figure.set_size_inches(10.5, 1.3 + 0.52 * len(results))
    labels = []
    for row, (name, result) in enumerate(results.items()):
        medians = {variant: statistics.median(times) for variant, times in result["times"].items()}
        labels.append(
            f"{WORKLOADS[name].title}\n{result['layers']} layers; the peer takes {_duration(medians['peer'])}"
        )
        variants = [variant for variant in BARS if variant in medians]
        for index, variant in enumerate(variants):
            ratio, place = medians["peer"] / medians[variant], row + 0.42 * (index - (len(variants) - 1) / 2)
            bar = panel.barh(place, ratio - 1, 0.38, left=1, **BARS[variant])
            panel.bar_label(bar, [f"{ratio:.{int(ratio < 10)}f}x ({_duration(medians[variant])})"], padding=4)
    panel.set_yticks(range(len(labels)), labels, fontsize=9)
    panel.set(xscale="log", ylim=(len(labels) - 0.4, -0.6), xlabel="Times as fast as the peer in float32 (log scale)")
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if tick < 2 * panel.dataLim.x1]
    panel.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    panel.set_xlim(min(1, panel.dataLim.x0), 3 * panel.dataLim.x1)
    panel.minorticks_off()
    panel.grid(False, axis="y")
    panel.set_axisbelow(True)
    by_label = {label: bar for bar, label in zip(*panel.get_legend_handles_labels(), strict=True)}
    panel.legend(by_label.values(), by_label, loc="lower right", frameon=False)
    figure.suptitle(f"Against stock XLNet and transformers 4's Transformer-XL\n{hardware()}")
    figure.savefig(path, dpi=90)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.1)}f} ms"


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
    profile, unit = result["profile"], "bytes" if "bytes" in result["profile"] else "operations"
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
