"""The processor's short cuts against the plain calls."""

import copy
import pickle

import pytest
import torch
from helpers import close, tiny, tokens

import transformers_xl as xl
from transformers_xl.modeling import processor

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch build has no oneDNN")


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_keeps_the_mean_and_follows_the_seed(probability):
    ones = torch.ones(999, 1001)
    torch.manual_seed(1)
    dropped = processor.drop(ones, probability)
    for lane in range(4):  # Each quarter of a draw must be fair.
        assert (dropped.flatten()[lane::4] == 0).float().mean() == pytest.approx(probability, abs=0.005)
    assert dropped.max() == pytest.approx(1 / (1 - probability), rel=1e-3)
    torch.manual_seed(1)
    assert torch.equal(processor.drop(ones, probability), dropped)
    assert not torch.equal(processor.drop(ones, probability), dropped)


@needs_onednn
@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetForSequenceClassification])
def test_onednn_products_equal_the_plain_ones(cls, monkeypatch):
    model, ids = tiny(cls), tokens(3, 9)
    labels = ids if cls is xl.TransfoXLLMHeadModel else torch.tensor([0, 1, 1])

    def results(enabled):
        monkeypatch.setattr(processor, "ONEDNN_BACKWARD", enabled)
        monkeypatch.setattr(processor, "ONEDNN_FORWARD", enabled)
        model.zero_grad()
        with torch.profiler.profile() as profile:
            model(ids, labels=labels).loss.backward()
        assert any("mkldnn" in event.name for event in profile.events()) == enabled
        with torch.no_grad():
            return model(ids).logits, [parameter.grad for parameter in model.parameters()]

    monkeypatch.setattr(processor, "LARGE_WEIGHT", 0)
    close(results(True), results(False))


@needs_onednn
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("wide", [10, 11])
@pytest.mark.parametrize("outputs", [47, 50, 192])
@pytest.mark.parametrize("rows", [(), (0,), (1, 1), (2, 3), (16,), (3, 7)])
def test_a_product_of_any_shape_equals_the_plain_one(rows, outputs, wide, backward, monkeypatch):
    monkeypatch.setattr(processor, "WIDE_INPUT", wide)
    for name, value in {"ONEDNN_FORWARD": True, "ONEDNN_BACKWARD": backward, "LARGE_WEIGHT": 0}.items():
        monkeypatch.setattr(processor, name, value)
    layer, inputs = torch.nn.Linear(10, outputs), torch.randn(*rows, 20, requires_grad=True)

    def results(product):
        gradients = torch.autograd.grad(product(inputs[..., ::2]).sin().sum(), [inputs, *layer.parameters()])
        with torch.no_grad():
            return product(inputs[..., ::2]), gradients

    close(results(lambda strided: processor.project(layer, strided)), results(layer))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_in_parts_has_the_gradients_of_its_slices(frozen, monkeypatch):
    layer, sizes = torch.nn.Linear(10, 30), [4, 17, 9]
    layer.weight.requires_grad_(not frozen)
    inputs = [torch.randn(*rows, 10, requires_grad=True) for rows in ((2, 3), (0,), (5,))]
    leaves = [leaf for leaf in (*inputs, *layer.parameters()) if leaf.requires_grad]

    def with_gradients(parts):
        return parts, torch.autograd.grad(sum(part.sin().sum() for part in parts), leaves)

    expected = with_gradients([layer(rows).split(sizes, dim=-1)[part] for part, rows in enumerate(inputs)])
    monkeypatch.setattr(processor, "LARGE_WEIGHT", 0)
    close(with_gradients(processor.project_parts(layer, inputs, sizes)), expected)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 16, 128, 1728), (1, 12, 4096, 4096), (512, 12, 80, 2**15)])
@pytest.mark.parametrize("training", [False, True])
def test_a_block_is_never_empty_or_larger_than_its_input(shape, training):
    batch, heads, query_len, key_len = shape
    with torch.set_grad_enabled(training):
        block = processor.block_shape(torch.zeros(()).expand(batch, heads, query_len, 64), key_len)
    assert 1 <= block[0] <= heads and 1 <= block[1] <= query_len


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
@pytest.mark.parametrize("padded", [False, True])
def test_decoding_by_plain_products_equals_the_fused_kernel(cls, padded, monkeypatch):
    model, ids = tiny(cls), tokens(2, 9)
    mask = torch.arange(9) >= torch.tensor([[0], [3 * padded]])

    def results(is_amd):
        monkeypatch.setattr(processor, "_IS_AMD", is_amd)
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        with torch.profiler.profile() as profile:
            logits = model.generate(ids, attention_mask=mask.long(), eos_token_id=-1, **options).logits
        return logits, sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events())

    monkeypatch.setattr(processor, "MANY_KEY_ENTRIES", 0)
    (by_products, few_calls), (fused, calls) = results(True), results(False)
    assert few_calls < calls
    close(by_products, fused)


@pytest.mark.skipif(not hasattr(processor.mmap, "MADV_HUGEPAGE"), reason="only Linux maps its buffers")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_memory_on_its_own_pages_is_like_any_other(dtype, mode, monkeypatch, tmp_path):
    model, ids = tiny(xl.TransfoXLLMHeadModel).to(dtype), tokens(2, 80)

    def results(threshold):
        monkeypatch.setattr(processor, "LARGE_BUFFER_BYTES", threshold)
        mems = None
        with mode():
            for segment in ids.split(8, dim=1):
                mems = model(segment, mems=mems).mems
        assert mems[0].untyped_storage().resizable() == (threshold > 1)
        mems.save(tmp_path / "mems")
        copies = copy.deepcopy(mems), pickle.loads(pickle.dumps(mems)), xl.Memory.load(tmp_path / "mems")
        with mode():
            logits = [model(ids[:, :3], mems=each).logits for each in (*copies, mems)]
            mems[0].share_memory_().mul_(2)
            return logits, model(ids[:, :3], mems=mems).logits

    close(results(1), results(2**40))
