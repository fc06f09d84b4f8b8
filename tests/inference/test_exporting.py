"""`torch.compile`, `torch.export` and ONNX, at other sizes than were traced, over several segments."""

import onnxruntime
import pytest
import torch
from every_head import HEADS, labelled
from helpers import close, padded, tiny, tokens

import transformers_xl as xl

MODELS = [
    (xl.TransfoXLLMHeadModel, {"n_layer": 1, "mem_len": 6, "clamp_len": 4}),
    (xl.TransfoXLForSequenceClassification, {"n_layer": 1, "zero_init_mems": False, "window_follows_memory": True}),
    (xl.XLNetModel, {"n_layer": 1, "mem_len": 6}),
    (xl.XLNetForSequenceClassification, {"n_layer": 2, "mem_len": 0}),
    (xl.XLNetForQuestionAnsweringSimple, {"n_layer": 1, "mem_len": 5, "reuse_len": 3}),
]


@pytest.mark.slow
@pytest.mark.parametrize("cls, options", MODELS)
@torch.no_grad()
def test_exported_programs_and_onnx_equal_the_model(cls, options, tmp_path):
    model = tiny(cls, **options)
    config, program = model.config, xl.export(model).module()
    xl.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def onnx(**inputs):
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        return {
            output.name: torch.from_numpy(array) for output, array in zip(session.get_outputs(), outputs, strict=True)
        }

    for run, batch in ((program, 3), (program, 1), (onnx, 3), (onnx, 1)):
        mems, state = None, {}
        if config.mem_len:
            filled = torch.full((batch, config.mem_len), getattr(config, "zero_init_mems", False))
            state = {"mems": torch.zeros(config.n_layer, config.mem_len, batch, 24), "mems_mask": filled}
        for length, side in ((4, "left"), (1, "left"), (19, "right"), (7, "left")):
            inputs = padded([tokens(max(1, length - 2 * row)) for row in range(batch)], side)
            if config.model_type == "xlnet":
                inputs["token_type_ids"] = torch.randint(2, (batch, length))
            expected, actual = model(**inputs, mems=mems), run(**inputs, **state)
            name = next(iter(expected))
            real = inputs["attention_mask"].bool() if "Sequence" not in cls.__name__ else slice(None)
            close(actual[name][real], expected[name][real])
            mems, state = expected.mems, {key: actual[f"new_{key}"] for key in state}


@pytest.mark.slow
@pytest.mark.parametrize("cls", HEADS)
def test_every_head_compiles_to_one_graph(cls):
    torch.compiler.reset()
    model = tiny(cls, n_layer=1, use_mems_train=True).train()
    compiled, mems = torch.compile(model, fullgraph=True, backend="eager"), None
    for lengths in ((7, 4), (9, 3)):
        inputs = labelled(cls, padded([tokens(length) for length in lengths], "left"))
        actual = compiled(**inputs, mems=mems)
        close(actual.loss, model(**inputs, mems=mems).loss)
        mems = actual.mems


@pytest.mark.slow
@pytest.mark.parametrize("cls, backend", [(xl.TransfoXLModel, "eager"), (xl.XLNetModel, "inductor")])
@torch.no_grad()
def test_one_compilation_serves_all_sizes(cls, backend):
    torch.compiler.reset()
    model = tiny(cls, n_layer=1, mem_len=6)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for index, (batch, length) in enumerate([(3, 7), (5, 9), (2, 13)]):
        ids, mems = tokens(batch, length), [torch.randn(6, batch, 24)]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = compiled(ids, mems=mems)
        expected = model(ids, mems=mems)
        close((actual[0], list(actual.mems)), (expected[0], list(expected.mems)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("cls", [*HEADS, xl.TransfoXLModel, xl.XLNetModel])
@torch.no_grad()
def test_torchscript_and_its_onnx_work_at_a_fixed_shape(cls, tmp_path):
    model = tiny(cls, n_layer=2)
    example, other = (padded([tokens(7), tokens(short)], side) for short, side in ((7, "left"), (3, "right")))
    if cls is xl.XLNetForMultipleChoice:
        example, other = ({name: rows[None] for name, rows in inputs.items()} for inputs in (example, other))
    expected = model(**other)
    name, real = next(iter(expected)), other["attention_mask"].bool()
    real = real if expected[name].shape[:2] == real.shape else slice(None)
    traced = torch.jit.trace(model, example_kwarg_inputs=example, strict=False)
    close(traced(**other)[name][real], expected[name][real])
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=example, input_names=list(example), dynamo=False)
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {k: v.numpy() for k, v in other.items()})
    close(torch.from_numpy(outputs[0])[real], expected[name][real])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@torch.no_grad()
def test_torchscript_carries_the_memory_as_one_tensor(cls):
    model, ids = tiny(cls, mem_len=4, return_dict=False), tokens(2, 5)
    states = mems = torch.randn(3, 4, 2, 24)
    traced = torch.jit.trace(model, example_kwarg_inputs={"input_ids": ids, "mems": states})
    for _ in range(2):
        (actual, states), (expected, mems) = traced(input_ids=ids, mems=states), model(ids, mems=mems)
        close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetForSequenceClassification])
def test_compiled_training_with_mems_gets_whole_graphs_and_few_of_them(cls):
    torch.compiler.reset()
    model, graphs, mems = tiny(cls, n_layer=1, use_mems_train=True, zero_init_mems=False).train(), [], None
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    for length in (5, 7, 6, 9, 8, 11, 5, 12, 10):
        inputs = labelled(cls, padded([tokens(length), tokens(3)], "right"))
        expected, output = model(**inputs, mems=mems), compiled(**inputs, mems=mems)
        close((output.loss, list(output.mems)), (expected.loss, list(expected.mems)))
        output.loss.backward()
        mems = compiled(**inputs, mems=mems).mems
    assert len(graphs) <= 4
