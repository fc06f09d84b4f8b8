"""Each instruction set's build of the kernels against plain PyTorch, on seeded odd shapes."""

import random
import zlib

import pytest
import torch
from helpers import close, padded, tiny, tokens
from test_fast_path import random_case, run, run_stream
from torch import nn
from torch.nn import functional as F

import transformers_xl as xl
from transformers_xl.inference.int8_linear import Int8Linear
from transformers_xl.modeling.attention.masks import Mask
from transformers_xl.modeling.attention.relative import Biases, naive_attention
from transformers_xl.native import attention, decoder, elementwise, library, linear

LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]


@pytest.mark.parametrize("seed", range(24))
def test_models_with_any_options_equal_the_plain_path(seed, kernels, request):
    model, segments = random_case(zlib.crc32(request.node.name.encode()))  # Other cases for each build.
    expected = run(model, segments, "eager")
    close(run(model, segments, "sdpa"), expected, 5e-5)
    with torch.no_grad():
        close(run(model.eval(), segments, "sdpa"), expected[:2], 5e-5)


def attention_case(seed, longest=700):
    """Queries, keys, values, position keys and the four biases, and a mask. The longest need several tiles."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, width = draw.choice([1, 2, 6]), draw.choice([1, 3]), draw.choice([1, 7, 16, 41, 64, 130])
    length, memory_len = draw.randint(1, longest // 8), draw.choice([0, 5, draw.randint(0, longest)])
    key_len = memory_len + length
    optional = {
        "window": draw.randint(0, key_len),
        "key_mask": torch.rand(batch, key_len) < draw.choice([0.05, 0.8]),
        "segment_ids": torch.randint(3, (batch, key_len)),
        "perm_mask": torch.rand(batch, length, length) < 0.5,
    }
    chosen = {name: value for name, value in optional.items() if draw.random() < 0.5}
    mask = Mask(memory_len, length, torch.device("cpu"), causal=draw.random() < 0.5, **chosen)
    if mask.key_mask is not None and draw.random() < 0.5:
        mask = mask.skipping_padding()
    if draw.random() < 0.3:
        mask = mask.for_queries_at(torch.randint(-1, length + 1, (batch, draw.randint(1, 30))), sees_self=False)
    largest, smallest = mask.distance_range
    shapes = [(batch, heads, count, width) for count in (mask.query_len, key_len, key_len)]
    shapes += [(draw.choice([1, 2 - batch % 2]), heads, largest - smallest + 1, width)]
    shapes += [(heads, width)] * 3 + [(2, heads, width)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes], mask


def with_gradients(output, inputs, **options):
    return output, torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True, **options)


def relative_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("seed", range(18))
def test_attention_and_its_gradients(seed, kernels):
    inputs, mask = attention_case(seed)
    arguments = *inputs[:4], Biases(*inputs[4:]), mask, 0.0
    expected = with_gradients(naive_attention(*arguments)[0], inputs)
    relative_close(with_gradients(attention.native_attention(*arguments), inputs), expected)
    assert kernels == ["attention_forward", "attention_backward"]


@pytest.mark.parametrize("seed", range(6))
def test_attention_drops_the_same_weights_in_both_passes(seed, kernels):
    inputs, mask = attention_case(seed)
    arguments = *inputs[:4], Biases(*inputs[4:]), mask
    weights = naive_attention(*arguments, 0.0)[1]
    torch.manual_seed(seed)
    factors = elementwise.dropout_factors(weights.shape, elementwise.draw_dropout(0.3))
    expected = with_gradients(((weights * factors) @ inputs[2]).transpose(1, 2).flatten(2), inputs)
    torch.manual_seed(seed)
    relative_close(with_gradients(attention.native_attention(*arguments, 0.3), inputs), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(3))
def test_attention_reads_16_bits_and_computes_in_32(seed, dtype, kernels):
    inputs, mask = attention_case(seed)
    rounded, biases = [tensor.to(dtype) for tensor in inputs[:4]], Biases(*inputs[4:])
    expected = naive_attention(*(tensor.float() for tensor in rounded), biases, mask, 0.0)[0]
    torch.testing.assert_close(
        attention.native_attention(*rounded, biases, mask, 0.0), expected.to(dtype), atol=1e-5, rtol=2**-7
    )


def test_second_derivatives_and_batches_of_gradients(kernels):
    inputs, mask = attention_case(1, longest=60)

    def derivatives(output):
        batch = torch.eye(3, output.numel()).view(3, *output.shape)
        batched = torch.autograd.grad(output, inputs[:3], batch, is_grads_batched=True, retain_graph=True)
        first = with_gradients(output, inputs[:4], create_graph=True)[1]
        return batched, torch.autograd.grad(sum(part.square().mean() for part in first), inputs[:4])

    arguments = *inputs[:4], Biases(*inputs[4:]), mask, 0.0
    relative_close(derivatives(attention.native_attention(*arguments)), derivatives(naive_attention(*arguments)[0]))


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_is_fair_and_independent_and_its_gradient_repeats_it(probability, kernels):
    ones = torch.ones(999, 1001, requires_grad=True)
    first, second = (elementwise.native_dropout(ones, probability) for _ in range(2))
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    assert first.max().item() == pytest.approx(1 / (1 - probability), rel=1e-3)
    is_dropped = (first == 0).float()
    assert is_dropped.mean() == pytest.approx(probability, abs=0.002)
    neighbours = [is_dropped.roll(shift, dims=axis) for axis in (0, 1) for shift in (1, 2, 16, 32)]
    for other in (*neighbours, second == 0):
        assert (is_dropped * other).mean() == pytest.approx(probability**2, abs=0.003)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU(), nn.GELU("tanh")])
@pytest.mark.parametrize("count", [1, 37, 70_001])
def test_activations(activation, count, kernels):
    inputs = torch.cat([torch.randn(count) * 4, torch.tensor([0, 1e4, -1e4, 1e30, -1e30, torch.nan])])
    expected = activation(inputs.double()).float()
    actual = elementwise.activate_in_place(activation, inputs)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("seed", range(16))
def test_a_matmul_of_few_rows(seed, kernels):
    draw = random.Random(seed)
    rows, width, outputs = draw.randint(1, linear.MAX_FEW_ROWS), draw.randint(1, 300), draw.randint(1, 300)
    weight = torch.randn(outputs, width) if seed % 2 else torch.randn(width, outputs).t()
    weight = weight.to(draw.choice([torch.float32, torch.bfloat16]))
    inputs, bias = torch.randn(rows, width), draw.choice([None, torch.randn(outputs)])
    close(linear.few_rows_linear(inputs, weight, bias), F.linear(inputs, weight.float(), bias))


@pytest.mark.parametrize("seed", range(16))
def test_int8_equals_its_pytorch_form(seed, kernels, monkeypatch):
    draw = random.Random(seed)
    rows, width, outputs = draw.choice([1, 3, 8, 9, 131]), draw.randint(2, 1100), draw.randint(1, 200)
    layer = Int8Linear(torch.randn(outputs, width), draw.choice([None, torch.randn(outputs)])).eval()
    # These inputs lie on the levels, so that no rounding can go either way.
    inputs = torch.randint(256, (rows, width)).float()
    inputs[:, :2] = torch.tensor([0, 255])
    inputs = (inputs - 100) * torch.rand(rows, 1) / 100
    actual = layer(inputs)
    assert kernels == ["int8_matmul" if rows > linear.MAX_FEW_ROWS else "few_rows_linear"]
    monkeypatch.setattr(library, "load", lambda: None)
    close(actual, layer(inputs), 5e-4)


@pytest.mark.parametrize("seed", range(10))
def test_decoding_equals_the_plain_path(seed, kernels):
    draw, cls = random.Random(seed), LANGUAGE_MODELS[seed % 2]
    options = {"n_layer": 2, "n_head": draw.choice([1, 3]), "d_head": draw.choice([5, 16, 41, 64, 80])}
    options |= {"d_model": draw.choice([6, 66]), "d_inner": draw.randint(1, 150), "mem_len": draw.choice([3, 70])}
    options |= {"same_length": draw.random() < 0.5, "clamp_len": draw.choice([-1, 4])}
    options |= (
        {"ff_activation": draw.choice(["gelu", "gelu_new", "relu"])} if seed % 2 else {"pre_lnorm": seed % 4 == 0}
    )
    model = tiny(cls, **options)
    prompts = padded([tokens(draw.randint(1, 60)) for _ in range(draw.choice([1, 2, 5]))], "left")
    settings = {"max_new_tokens": 6, "num_beams": draw.choice([1, 3]), "eos_token_id": -1, "pad_token_id": 0}

    def logits():
        return model.generate(**prompts, **settings, do_sample=False, output_logits=True, return_dict_in_generate=True)

    actual = logits().logits
    assert kernels.count("decode") == 5
    model.set_attn_implementation("eager")
    close(actual, logits().logits, 2e-4)


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.float16])
def test_a_mems_loop_in_int8(cls, cache_dtype, kernels, monkeypatch):
    monkeypatch.setattr(decoder, "MIN_WIDTH_FOR_HALF_CACHE", 0 if cache_dtype == torch.float16 else 512)
    model, segments = tiny(cls, n_layer=2, d_head=21), tokens(2, 20).split([4, 5, 1, 1, 1, 6, 1, 1], dim=1)
    quantized = xl.quantize(model)
    with torch.no_grad():
        actual = torch.cat(run_stream(quantized, segments), dim=1)
        assert kernels.count("decode") == 5
        quantized.set_attn_implementation("eager")
        plain, exact = (torch.cat(run_stream(each, segments), dim=1) for each in (quantized, model))
    assert (actual - exact).norm() < 1.1 * (plain - exact).norm()
    # The median, since a last bit can round one token's input to another int8 level.
    assert ((actual - plain).abs().median() < 1e-5) == (cache_dtype == torch.float32)


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
def test_decoding_under_autocast_is_as_exact_as_the_plain_path(cls, kernels):
    model, ids = tiny(cls), tokens(2, 9)

    def logits():
        only_one = {"prefix_allowed_tokens_fn": lambda *_: [20], "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, max_new_tokens=8, do_sample=False, **only_one).logits)

    exact = logits()
    kernels.clear()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        error = (logits() - exact).abs().mean()
        assert kernels.count("decode") == 7
        model.set_attn_implementation("eager")
        assert 0 < error < 1.2 * (logits() - exact).abs().mean()
