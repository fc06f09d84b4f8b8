"""The faster operations for CPUs against PyTorch's plain ones."""

import pytest
import torch
from helpers import close, dense_flops, tiny, tokens

import transformers_xl as xl
from transformers_xl.modeling.fast import blocked_attention, cpu_ops, fast_modules

pytestmark = pytest.mark.usefixtures("without_kernels")
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch build has no oneDNN")


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_keeps_the_mean_and_follows_the_seed(probability):
    ones = torch.ones(999, 1001)
    torch.manual_seed(1)
    dropped = cpu_ops.drop(ones, probability)
    for lane in range(4):  # Each quarter of a draw must be fair.
        assert (dropped.flatten()[lane::4] == 0).float().mean() == pytest.approx(probability, abs=0.005)
    assert dropped.max() == pytest.approx(1 / (1 - probability), rel=1e-3)
    torch.manual_seed(1)
    assert torch.equal(cpu_ops.drop(ones, probability), dropped)
    assert not torch.equal(cpu_ops.drop(ones, probability), dropped)


@needs_onednn
@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetForSequenceClassification])
def test_onednn_matmuls_equal_the_plain_ones(cls, monkeypatch):
    model, ids = tiny(cls), tokens(3, 9)
    labels = ids if cls is xl.TransfoXLLMHeadModel else torch.tensor([0, 1, 1])

    def results(enabled):
        monkeypatch.setattr(cpu_ops, "USES_ONEDNN_TRANSPOSED", enabled)
        monkeypatch.setattr(cpu_ops, "USES_ONEDNN", enabled)
        monkeypatch.setattr(fast_modules, "USES_ONEDNN", enabled)
        model.zero_grad()
        with torch.profiler.profile() as profile:
            model(ids, labels=labels).loss.backward()
        assert any("mkldnn" in event.name for event in profile.events()) == enabled
        with torch.no_grad():
            return model(ids).logits, [parameter.grad for parameter in model.parameters()]

    monkeypatch.setattr(cpu_ops, "LARGE_WEIGHT", 0)
    close(results(True), results(False))


@needs_onednn
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rows", [(), (0,), (1, 1), (2, 3), (16,), (3, 7)])
def test_a_matmul_of_any_shape_equals_the_plain_one(rows, backward, monkeypatch):
    for name, value in {"USES_ONEDNN": True, "USES_ONEDNN_TRANSPOSED": backward, "LARGE_WEIGHT": 0}.items():
        monkeypatch.setattr(cpu_ops, name, value)
    layer, inputs = torch.nn.Linear(10, 47), torch.randn(*rows, 20, requires_grad=True)

    def results(matmul):
        gradients = torch.autograd.grad(matmul(inputs[..., ::2]).sin().sum(), [inputs, *layer.parameters()])
        with torch.no_grad():
            return matmul(inputs[..., ::2]), gradients

    close(results(lambda strided: cpu_ops.linear(strided, layer.weight, layer.bias)), results(layer))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_in_parts_has_the_gradients_of_its_slices(frozen, monkeypatch):
    layer, sizes = torch.nn.Linear(10, 30), [4, 17, 9]
    layer.weight.requires_grad_(not frozen)
    inputs = [torch.randn(*rows, 10, requires_grad=True) for rows in ((2, 3), (0,), (5,))]
    leaves = [leaf for leaf in (*inputs, *layer.parameters()) if leaf.requires_grad]

    def with_gradients(parts):
        return parts, torch.autograd.grad(sum(part.sin().sum() for part in parts), leaves)

    expected = with_gradients([layer(rows).split(sizes, dim=-1)[part] for part, rows in enumerate(inputs)])
    for name in ("LARGE_WEIGHT", "MIN_WEIGHTS"):
        monkeypatch.setattr(cpu_ops, name, 0)
    close(with_gradients(cpu_ops.linear_in_parts(layer, inputs, sizes)), expected)


@pytest.mark.parametrize("rows, has_hook", [(1, False), (5, False), (5, True)])
def test_parts_with_the_same_inputs_multiply_each_weight_once(rows, has_hook):
    layer, inputs, sizes = torch.nn.Linear(10, 30), torch.randn(rows, 10), [4, 17, 9]
    if has_hook:
        layer.register_forward_hook(lambda module, given, output: output + 1)
    close(cpu_ops.linear_in_parts(layer, [inputs] * 3, sizes), layer(inputs).split(sizes, dim=-1))
    assert dense_flops(lambda: cpu_ops.linear_in_parts(layer, [inputs] * 3, sizes)) == 2 * rows * 10 * 30


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 16, 128, 1728), (1, 12, 4096, 4096), (512, 12, 80, 2**15)])
@pytest.mark.parametrize("training", [False, True])
def test_a_block_is_never_empty_or_larger_than_its_input(shape, training):
    batch, heads, query_len, key_len = shape
    with torch.set_grad_enabled(training):
        block = blocked_attention.block_shape(torch.zeros(()).expand(batch, heads, query_len, 64), key_len)
    assert 1 <= block[0] <= heads and 1 <= block[1] <= query_len
