"""What the snippets of all tasks share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

Arrays = dict[str, Any]


def log_softmax(logits: Any) -> Any:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class ExportedModel:
    def __init__(self, folder: str | Path) -> None:
        if not tokenizers.__version__.startswith("0."):
            raise ImportError('Run: pip install "tokenizers<1". Version 1 gives no offsets, and has another API.')
        self.settings = json.loads(Path(folder, "config.json").read_bytes())["serving"]
        self.tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.graph = self.load(str(Path(folder, "model.onnx")))

    def load(self, path: str) -> Callable[[Arrays], Arrays]:
        """A function from the graph's inputs to its outputs. Override this for another runtime, or a GPU."""
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    def run(self, inputs: Arrays, previous: Arrays | None = None) -> Arrays:
        """The outputs for one row. A graph with memory goes on from its `previous` outputs."""
        batch = {name: np.asarray(row)[None] for name, row in inputs.items() if name in self.settings["inputs"]}
        batch.setdefault("attention_mask", np.ones_like(batch["input_ids"]))
        if shape := self.settings.get("mems_shape"):
            batch["mems"] = previous["new_mems"] if previous else np.zeros(shape, np.float32)
            batch["mems_mask"] = previous["new_mems_mask"] if previous else np.zeros((1, shape[1]), bool)
        return {name: array if "mems" in name else array[0] for name, array in self.graph(batch).items()}
