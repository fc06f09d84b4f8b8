"""Stock XLNet in ONNX Runtime and in OpenVINO, exported at one fixed shape and run in float32."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class _LastStates(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)), use_mems=False)[0]


def in_runtime(runtime: str, model: Any, batch: dict[str, torch.Tensor], folder: Path) -> Callable[[], torch.Tensor]:
    """A function that runs `model` on `batch`."""
    path, names, threads = str(folder / f"{runtime}.onnx"), list(batch), torch.get_num_threads()
    torch.onnx.export(_LastStates(model, names).eval(), tuple(batch.values()), path, input_names=names, dynamo=False)
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    if runtime == "onnxruntime":
        import onnxruntime  # noqa: PLC0415

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda: torch.from_numpy(session.run(None, arrays)[0])
    import openvino  # noqa: PLC0415

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda: torch.from_numpy(compiled(arrays)[0])
