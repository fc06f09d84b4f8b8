"""A TorchScript trace, and what is made from one, takes any batch size and length, as with transformers' XLNet."""

import onnxruntime
import pytest
import torch
from helpers import close, padded, tiny, tokens

import transformers_xl as xl

MODELS = {
    "xlnet": (xl.XLNetModel, {}),
    "xlnet-causal": (xl.XLNetLMHeadModel, {"attn_type": "uni", "clamp_len": 5, "reuse_len": 4}),
    "xlnet-classifier": (xl.XLNetForSequenceClassification, {}),
    "xlnet-tagger": (xl.XLNetForTokenClassification, {}),
    "xlnet-spans": (xl.XLNetForQuestionAnsweringSimple, {}),
    "xlnet-beams": (xl.XLNetForQuestionAnswering, {"start_n_top": 2, "end_n_top": 2}),
    "transfo-xl": (xl.TransfoXLLMHeadModel, {}),
    "transfo-xl-empty": (xl.TransfoXLModel, {"zero_init_mems": False, "mem_len": 8}),
    "transfo-xl-classifier": (xl.TransfoXLForSequenceClassification, {"same_length": False}),
}


class ByPosition(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        output = self.model(**dict(zip(self.names, tensors, strict=True)))
        return output[0] if "attention_mask" in self.names else (output[0], torch.stack(list(output.mems)))


def inputs_for(model, is_padded, *lengths):
    inputs = padded([tokens(length) for length in lengths], "left")
    if model.config.model_type == "xlnet":
        inputs["token_type_ids"] = torch.randint_like(inputs["input_ids"], 2)
    return inputs if is_padded else {"input_ids": inputs["input_ids"]}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_trace_and_the_older_onnx_exporter(name, is_padded, tmp_path):
    cls, options = MODELS[name]
    model = tiny(cls, n_layer=1, **options)
    example = inputs_for(model, is_padded, 6, 6)
    wrapped, names, path = ByPosition(model, list(example)), list(example), str(tmp_path / "model.onnx")
    traced = torch.jit.trace(wrapped, tuple(example.values()))
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(wrapped.eval(), tuple(example.values()), path, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(path)
    for lengths in ((3,), (23, 9, 17)):
        inputs = inputs_for(model, is_padded, *lengths)
        expected = wrapped(*inputs.values())
        close(traced(*inputs.values()), expected)
        used = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
        close(tuple(map(torch.from_numpy, session.run(None, used))), (expected,) if is_padded else expected)


@pytest.mark.parametrize("name", ["xlnet", "transfo-xl", "transfo-xl-empty", "transfo-xl-classifier"])
@torch.no_grad()
def test_a_trace_takes_a_memory_of_any_length(name):
    cls, options = MODELS[name]
    wrapped = ByPosition(tiny(cls, **options), ["input_ids", "mems"])
    traced = torch.jit.trace(wrapped, (tokens(2, 6), torch.randn(3, 4, 2, 24)))
    inputs = tokens(3, 11), torch.randn(3, 19, 3, 24)
    close(traced(*inputs), wrapped(*inputs))
