"""Showing how training goes: a bar while it runs, and a picture afterwards."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path


def draw_loss(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Draw Trainer's logged losses, if there are any and matplotlib is installed."""
    curves = {
        label: points
        for label, key in (("training", "loss"), ("validation", "eval_loss"))
        if (points := [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None])
    }
    if not curves or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), label=label, marker="o" if len(points) < 30 else None, markersize=4)
    axes.set(xlabel="step", ylabel="loss", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
