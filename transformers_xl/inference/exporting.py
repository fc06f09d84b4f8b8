"""`torch.export` and ONNX, with the memory as plain inputs and outputs."""

import inspect
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import PreTrainedModel

from ..modeling.config import RecurrentConfig
from ..modeling.memory import Memory
from ..quantization.int8_format import is_int8

FREE_SIZES = {"batch": 2, "choices": 3, "targets": 5, "slots": 7, "length": 11}
"""The axes that may have any size, and the size at which each is traced."""


class _PlainTensors(nn.Module):
    """A model whose memory is one tensor, with a mask that says which slots are filled."""

    def __init__(self, model: PreTrainedModel, mem_len: int) -> None:
        super().__init__()
        self.model, self.mem_len = model, mem_len

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        mems: Tensor | None = None,
        mems_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        resets: Tensor | None = None,
        perm_mask: Tensor | None = None,
        target_positions: Tensor | None = None,
        p_mask: Tensor | None = None,
        cls_index: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Each input is named, because `torch.export` cannot give free sizes to `**kwargs`."""
        inputs: dict[str, Any] = {name: value for name, value in locals().items() if isinstance(value, Tensor)}
        has_memory = "mems" in inputs
        if has_memory:
            inputs |= {"mems": Memory(inputs["mems"].unbind(), inputs.pop("mems_mask")), "mem_len": self.mem_len}
        if isinstance(self.model.config, RecurrentConfig):
            inputs["use_cache"] = has_memory
        output = self.model(**inputs, return_dict=True)
        results = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        if has_memory:
            results |= {"new_mems": torch.stack(list(output.mems)), "new_mems_mask": output.mems.attention_mask}
        return results


def export(
    model: PreTrainedModel, mem_len: int | None = None, *, inputs_embeds: bool = False, resets: bool = False
) -> ExportedProgram:
    """Export for any batch size and length. Call the program's `module()` with keywords; it returns a dictionary.

    The inputs are `input_ids`, `attention_mask`, XLNet's `token_type_ids` and, unless `mem_len` (by default the
    config's) is 0, `mems` [layers, mem_len, B, C] and the boolean `mems_mask` [B, mem_len]. Start with zeros, and a
    mask that is false. Then pass on `new_mems` and `new_mems_mask`.

    Args:
        model: Either model, with any head.
        mem_len: The slots of the memory. By default the config's; 0 exports without memory. -1 keeps everything: the
            memory then starts with one empty slot, and grows.
        inputs_embeds: Take `inputs_embeds` [B, T, C] in place of `input_ids`.
        resets: Also take the booleans `resets` [B, T], true where a row starts again.
    """
    config = model.config
    if getattr(config, "segment_len", None):
        raise ValueError(
            "A graph cannot loop over a long document. `transformers-xl export` writes the step for one segment, and "
            "the loop. For the step alone, set segment_len to None in the config."
        )
    if getattr(config, "bi_data", False):
        raise ValueError("bi_data cannot be exported. Set it to False in the config first.")
    if not (isinstance(inputs_embeds, bool) and isinstance(resets, bool)):
        raise TypeError("inputs_embeds and resets are True or False here. The exported program takes the tensors.")
    if resets and "resets" not in inspect.signature(model.forward).parameters:
        raise ValueError(f"{type(model).__name__} takes no resets.")
    names = ["inputs_embeds" if inputs_embeds else "input_ids", "attention_mask"]
    names += ["token_type_ids"] * (config.model_type == "xlnet") + ["resets"] * resets
    return trace(model, names, (config.mem_len or 0) if mem_len is None else mem_len)


def export_onnx(
    model: PreTrainedModel,
    path: str | Path,
    mem_len: int | None = None,
    *,
    inputs_embeds: bool = False,
    resets: bool = False,
) -> None:
    """Write `export`'s program as ONNX, with the same names. It needs the `onnx` extra.

    Args:
        model, mem_len, inputs_embeds, resets: As for `export`.
        path: The file to write. Weights that are too large for it go into a `.data` file beside it.
    """
    write_onnx(export(model, mem_len, inputs_embeds=inputs_embeds, resets=resets), path)


def trace(model: PreTrainedModel, names: Sequence[str], mem_len: int) -> ExportedProgram:
    """The program that takes these arguments of `forward`, and the memory unless `mem_len` is 0."""
    if is_int8(model.config):
        raise RuntimeError("An int8 model cannot be exported. Export the float model instead.")
    layouts, example = _input_layouts(model, mem_len), {}
    free_axes: Any = torch.export.ShapesCollection()
    for name in [*names, *["mems", "mems_mask"] * bool(mem_len)]:
        dtype, axes = layouts[name]
        shape = [FREE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
        example[name] = torch.ones(shape, dtype=dtype, device=model.device)
        free_axes[example[name]] = {index: Dim.DYNAMIC for index, axis in enumerate(axes) if isinstance(axis, str)}
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            return torch.export.export(_PlainTensors(model, mem_len).eval(), (), example, dynamic_shapes=free_axes)
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _input_layouts(model: PreTrainedModel, mem_len: int) -> dict[str, tuple[torch.dtype, Sequence[str | int]]]:
    """Each input's dtype and axes. An axis is a fixed size, or one of `FREE_SIZES`."""
    has_choices = "MultipleChoice" in type(model).__name__
    if has_choices and mem_len:
        raise ValueError("A multiple-choice model is exported without memory: pass mem_len=0.")
    tokens = ("batch", "choices", "length") if has_choices else ("batch", "length")
    slots, width = "slots" if mem_len < 0 else mem_len, model.config.hidden_size
    return {
        **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "p_mask"), (torch.long, tokens)),
        "inputs_embeds": (model.dtype, (*tokens, width)),
        "resets": (torch.bool, tokens),
        "cls_index": (torch.long, ("batch",)),
        "perm_mask": (torch.bool, ("batch", "length", "length")),
        "target_positions": (torch.long, ("batch", "targets")),
        "mems": (model.dtype, (model.config.num_hidden_layers, slots, "batch", width)),
        "mems_mask": (torch.bool, ("batch", slots)),
    }


def write_onnx(program: ExportedProgram, path: str | Path) -> None:
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # It misses torchvision.
    converted: Any = torch.onnx.export(program, output_names=list(program.call_spec.out_spec.context), verbose=False)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # Each has a stack trace, with this computer's paths.
    converted.save(path)
