"""What the papers' experiments share: options, sizes, and the way results are kept."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from measuring import hardware

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP = {"transfo-xl": "Transformer-XL", "no-memory": "Transformer-XL without memory", "vanilla": "Vanilla (GPT-2)"}
"""The models that `recurrence.py` trains, by folder."""


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--runs", type=Path, default=Path("runs"), help="where models, results and pictures go")
    options.add_argument("--full", action="store_true", help="the paper's size, for a GPU")
    return options


def panels(count: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # Experiments without a picture do without it.

    figure = Figure(figsize=(5.2 * count if count > 1 else 7, 3.8), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def finish(runs: Path, name: str, results: dict[str, Any], figure: Any = None) -> None:
    runs.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"hardware": hardware(), **results}, indent=1)
    (runs / f"{name}.json").write_text(text)
    print(text)
    if figure is not None:
        figure.savefig(runs / f"{name}.png", dpi=90)
