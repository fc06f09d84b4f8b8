"""Each instruction set's build of the kernels against plain PyTorch, on seeded odd shapes."""

import multiprocessing
import random
import signal
import threading
import zlib

import pytest
import torch
from attention_cases import attention_case
from helpers import close, layers_of, padded, tiny, tokens
from random_cases import check_extreme_values, check_strided_weights, random_case, run, run_stream
from torch import nn
from torch.nn import functional as F

import transformers_xl as xl
from transformers_xl.modeling.attention.masks import Mask
from transformers_xl.modeling.attention.relative import Biases, naive_attention
from transformers_xl.modeling.fast import cpu_ops, fast_modules
from transformers_xl.native import attention, elementwise, library, linear
from transformers_xl.native.decoder import NativeDecoder
from transformers_xl.native.sharing import no_sharing
from transformers_xl.quantization import int8_linear
from transformers_xl.quantization.int8_linear import Int8Linear

LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]


@pytest.mark.parametrize("seed", range(24))
def test_models_with_any_options_equal_the_plain_path(seed, kernels, request):
    model, segments = random_case(zlib.crc32(request.node.name.encode()))  # Other cases for each build.
    expected = run(model, segments, "eager")
    close(run(model, segments, "sdpa"), expected, 5e-5)
    with torch.no_grad():
        close(run(model.eval(), segments, "sdpa"), expected[:2], 5e-5)


@pytest.mark.parametrize("seed", range(6))
def test_strided_weights(seed, kernels, monkeypatch, request):
    check_strided_weights(zlib.crc32(request.node.name.encode()), monkeypatch)


@pytest.mark.parametrize("seed", range(48))
def test_extreme_values(seed, kernels):
    check_extreme_values(seed)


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
@pytest.mark.parametrize("seed", range(8))
def test_attention_in_16_bits_is_as_exact_as_the_plain_path(seed, dtype, kernels):
    inputs, mask = attention_case(seed)
    rounded, rest = [tensor.to(dtype) for tensor in inputs[:4]], (Biases(*inputs[4:]), mask, 0.0)
    exact, actual = (
        naive_attention(*(each.float() for each in rounded), *rest)[0],
        attention.native_attention(*rounded, *rest),
    )
    if dtype == torch.bfloat16 and library.has_fast_bfloat16():
        assert (actual - exact).norm() <= (naive_attention(*rounded, *rest)[0] - exact).norm()
    else:
        torch.testing.assert_close(actual, exact.to(dtype), atol=1e-5, rtol=2**-7)
    gradients = [torch.autograd.grad(output.sum(), rounded) for output in (actual, exact)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=2**-7)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("seed", range(6))
def test_gradients_of_huge_queries_and_keys_are_as_exact_as_the_plain_path_s(seed, dropout, kernels):
    inputs, mask = attention_case(seed)
    inputs = [(tensor * (1e4 if index < 3 else 1)).detach().requires_grad_() for index, tensor in enumerate(inputs)]
    torch.manual_seed(seed)
    output = attention.native_attention(*inputs[:4], Biases(*inputs[4:]), mask, dropout)

    def gradient(output):
        return torch.cat([part.flatten() for part in torch.autograd.grad(output.sum(), inputs, materialize_grads=True)])

    def plain(*own):
        weights = naive_attention(*own[:4], Biases(*own[4:]), mask, 0.0)[1]
        torch.manual_seed(seed)
        return gradient(
            (weights * elementwise.dropout_factors(weights.shape, elementwise.draw_dropout(dropout))) @ own[2]
        )

    exact = plain(*(tensor.double() for tensor in inputs))
    assert (gradient(output) - exact).norm() <= 3 * (plain(*inputs) - exact).norm() + 1e-6 * exact.norm()


@pytest.mark.parametrize("kernel", ["attention_forward", "attention_backward"])
def test_ctrl_c_ends_a_long_kernel(kernel, kernels, monkeypatch):
    """Left alone, the kernel would take many minutes."""
    length, call = 2**19, library.call
    queries, mask = torch.zeros(1, 1, length, 1, requires_grad=True), Mask(0, length, torch.device("cpu"))
    arguments = (
        queries,
        queries,
        queries,
        torch.zeros(1, 1, 2 * length + 1, 1),
        Biases(*torch.zeros(2, 1, 1)),
        mask,
        0.0,
    )

    def interrupted(name, *rest):
        if name == kernel:
            threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
            call(name, *rest)

    monkeypatch.setattr(library, "call", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    with pytest.raises(KeyboardInterrupt):
        attention.native_attention(*arguments).sum().backward()
    signal.signal(signal.SIGINT, handler)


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
    rounded = inputs.bfloat16()
    in_float32 = elementwise.activate_in_place(activation, rounded.float()).bfloat16()
    torch.testing.assert_close(
        elementwise.activate_in_place(activation, rounded), in_float32, atol=0, rtol=0, equal_nan=True
    )
    actual = elementwise.activate_in_place(activation, inputs)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("seed", range(16))
def test_a_matmul_of_few_rows(seed, kernels):
    draw = random.Random(seed)
    rows, width, outputs = draw.randint(1, linear.MAX_FEW_ROWS), draw.randint(1, 300), draw.randint(1, 300)
    weight = torch.randn(outputs, width) if seed % 2 else torch.randn(width, outputs).t()
    weight = weight.to(draw.choice([torch.float32, torch.bfloat16]))
    inputs, bias = torch.randn(rows, width), draw.choice([None, torch.randn(outputs)])
    close(linear.native_linear(inputs, weight, bias), F.linear(inputs, weight.float(), bias))


@pytest.mark.parametrize("seed", range(16))
def test_a_matmul_of_many_rows_in_bfloat16(seed, kernels):
    draw = random.Random(seed)
    rows, width, outputs = draw.randint(9, 150), draw.randint(1, 300), draw.randint(1, 300)
    # Small integers have exact products and sums, which leaves only the rounding of the result.
    weight, inputs, bias = (
        torch.randint(-9, 9, shape).float() for shape in [(outputs, width), (rows, width), (outputs,)]
    )
    weights = linear.Weights(weight if seed % 2 else weight.t().contiguous().t(), draw.choice([None, bias]))
    actual = linear.multiply(inputs.to(draw.choice(library.FLOAT_DTYPES)), weights, torch.bfloat16)
    assert torch.equal(actual, F.linear(inputs, *weights[:2]).bfloat16())


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@torch.no_grad()
def test_a_model_under_autocast_is_as_exact_as_the_plain_path(cls, kernels, monkeypatch):
    monkeypatch.setattr(cpu_ops, "LARGE_WEIGHT", 0)
    monkeypatch.setattr(fast_modules, "LARGE_INPUT", 0)
    model, ids = tiny(cls), tokens(3, 40)
    exact = model(ids)[0]
    with torch.autocast("cpu", torch.bfloat16):
        actual = model(ids)[0]
        assert ("many_rows_linear" in kernels) == library.has_fast_bfloat16()
        model.set_attn_implementation("eager")
        plain = model(ids)[0]
    assert actual.dtype == plain.dtype and 0 < (actual - exact).norm() < 1.1 * (plain - exact).norm()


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
    assert kernels == ["many_rows_linear" if rows > linear.MAX_FEW_ROWS else "few_rows_linear"]
    assert torch.equal(layer(inputs[-1:]), actual[-1:])
    monkeypatch.setattr(library, "load", lambda: None)
    monkeypatch.setattr(int8_linear, "CACHED_WEIGHTS", 5000)
    for has_int8_matmul in (False, True):
        monkeypatch.setattr(int8_linear, "HAS_INT8_MATMUL", has_int8_matmul)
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


@pytest.mark.parametrize("pre_lnorm", [False, True])
@pytest.mark.parametrize("in_int8", [False, True])
@torch.no_grad()
def test_the_fingerprint_equals_its_pytorch_form(pre_lnorm, in_int8, kernels):
    model, probe = tiny(xl.TransfoXLModel, d_head=21, pre_lnorm=pre_lnorm), torch.randn(1, 1, 24)
    layers = [layer.parts() for layer in layers_of(xl.quantize(model) if in_int8 else model)]
    actual = NativeDecoder(layers, None).fingerprint(probe)
    assert kernels == ["fingerprint"]
    outputs = [(*one.attention.keys_and_values(probe), one.attention.position_keys(probe)) for one in layers]
    close(actual, torch.cat([torch.cat(own, dim=-1).flatten() for own in outputs]), 1e-5)


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16])
def test_a_mems_loop_in_int8(cls, cache_dtype, kernels, monkeypatch):
    monkeypatch.setattr(int8_linear, "MIN_WIDTH_FOR_HALF_CACHE", 0 if cache_dtype == torch.bfloat16 else 512)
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


@pytest.mark.parametrize("cls", [xl.TransfoXLModel, xl.XLNetModel])
@pytest.mark.parametrize("large", ["inputs", "norm"])
@torch.no_grad()
def test_an_int8_step_on_huge_states_gives_the_uncached_result(cls, large, kernels, monkeypatch):
    monkeypatch.setattr(int8_linear, "MIN_WIDTH_FOR_HALF_CACHE", 0)
    model, embeds = xl.quantize(tiny(cls, n_layer=2)), torch.randn(8, 9, 24)
    (embeds if large == "inputs" else list(layers_of(model)[0].children())[1].layer_norm.weight).mul_(1e5)
    mems = model(inputs_embeds=embeds[:, 1:8], mems=model(inputs_embeds=embeds[:, :1]).mems).mems
    cached = model(inputs_embeds=embeds[:, 8:], mems=mems)[0]
    assert "decode" in kernels
    model.set_attn_implementation("eager")
    errors = (cached - model(inputs_embeds=embeds[:, 8:], mems=mems)[0]).abs()
    assert errors.isfinite().all() and (errors.max() if large == "inputs" else errors.median()) < 0.05


@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
@pytest.mark.parametrize("moment", ["between steps", "inside a step"])
def test_share_memory_in_another_thread_changes_no_logit(cls, moment, kernels, monkeypatch):
    model, ids, call, garbage = tiny(cls), tokens(2, 5), library.call, []

    def logits(*processors):
        settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
        return model.generate(
            ids, **settings, logits_processor=processors, output_logits=True, return_dict_in_generate=True
        ).logits

    def share():
        model.share_memory()
        garbage.extend(
            torch.full_like(parameter, torch.nan) for parameter in model.parameters()
        )  # In the freed memory.

    def start_sharing(_, scores):
        if kernels.count("decode") == 2:
            sharing.start()
            sharing.join(timeout=0.2 if moment == "inside a step" else None)
        return scores

    def call_while_sharing(kernel, *arguments):
        if kernel == "decode":
            start_sharing(None, None)
        call(kernel, *arguments)
        if kernel == "decode" and kernels.count("decode") == 3:
            assert not any(parameter.is_shared() for parameter in model.parameters())

    def wait_for_sharing(_, scores):
        if sharing.ident:
            sharing.join()
        return scores

    expected, sharing = logits(), threading.Thread(target=share)
    kernels.clear()
    if moment == "inside a step":
        monkeypatch.setattr(library, "call", call_while_sharing)
    close(logits(wait_for_sharing if moment == "inside a step" else start_sharing), expected, 0)
    assert garbage and kernels.count("decode") == 5


def test_a_process_that_is_forked_during_a_kernel_can_share_memory():
    worker = multiprocessing.get_context("fork").Process(target=torch.zeros(3).share_memory_, daemon=True)
    with no_sharing:
        worker.start()
    worker.join(timeout=20)
    assert worker.exitcode == 0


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
