"""`torch.export` and ONNX, with the memory as plain inputs and outputs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import PreTrainedModel

from ..modeling.memory import Memory


class _PlainTensors(nn.Module):
    """A model whose memory always has `mem_len` slots, and a mask that says which are filled."""

    def __init__(self, model: PreTrainedModel, mem_len: int) -> None:
        super().__init__()
        self.model, self.mem_len = model, mem_len

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        mems: Tensor | None = None,
        mems_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        inputs: dict[str, Any] = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if mems is not None:
            inputs |= {"mems": Memory(mems.unbind(), mems_mask), "mem_len": self.mem_len}
        output = self.model(
            input_ids, attention_mask=attention_mask, use_cache=mems is not None, return_dict=True, **inputs
        )
        results = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        if mems is not None:
            results |= {"new_mems": torch.stack(list(output.mems)), "new_mems_mask": output.mems.attention_mask}
        return results


def export(model: PreTrainedModel, mem_len: int | None = None) -> ExportedProgram:
    """Export for any batch size and length. Call the program's `module()` with keywords; it returns a dictionary.

    The inputs are `input_ids`, `attention_mask`, XLNet's `token_type_ids` and, unless `mem_len` (by default the
    config's) is 0, `mems` [layers, mem_len, B, C] and the boolean `mems_mask` [B, mem_len]. Start with zeros, and a
    mask that is false. Then pass on `new_mems` and `new_mems_mask`.

    Args:
        model: Either model, with any head.
        mem_len: The slots of the memory. By default the config's; 0 exports without memory.
    """
    config = model.config
    if getattr(config, "segment_len", None) or getattr(config, "bi_data", False):
        raise ValueError("segment_len and bi_data cannot be exported. Set them to None and False in the config first.")
    mem_len = (config.mem_len or 0) if mem_len is None else mem_len
    has_choices = "MultipleChoice" in type(model).__name__
    if has_choices and mem_len:
        raise ValueError("A multiple-choice model is exported without memory: pass mem_len=0.")
    shape = (2, 3, 11) if has_choices else (2, 11)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (config.model_type == "xlnet")]
    example = {name: torch.ones(shape, dtype=torch.long, device=model.device) for name in names}
    dynamic = {name: range(len(shape)) for name in names}
    if mem_len:
        example["mems"] = torch.zeros(
            config.n_layer, mem_len, 2, config.d_model, dtype=model.dtype, device=model.device
        )
        example["mems_mask"] = torch.ones(2, mem_len, dtype=torch.bool, device=model.device)
        dynamic |= {"mems": range(2, 3), "mems_mask": range(1)}
    free = {name: dict.fromkeys(dims, Dim.DYNAMIC) for name, dims in dynamic.items()}
    with torch.no_grad():
        return torch.export.export(_PlainTensors(model, mem_len).eval(), (), example, dynamic_shapes=free)


def export_onnx(model: PreTrainedModel, path: str | Path, mem_len: int | None = None) -> None:
    """Write `export`'s program as ONNX, with the same names. It needs the `onnx` extra.

    Args:
        model, mem_len: As for `export`.
        path: The file to write.
    """
    program = export(model, mem_len)
    torch.onnx.export(program, (), path, output_names=list(program.call_spec.out_spec.context), verbose=False)
