"""The Triton kernels in the interpreter, which must be chosen before Triton is imported. `test_triton.py` runs this."""

import pytest
import torch
from helpers import close, tiny
from operator_checks import check_compiled, check_operator
from random_cases import random_case, run

import transformers_xl as xl
from transformers_xl.modeling.attention.masks import Mask
from transformers_xl.modeling.attention.relative import Biases, naive_attention
from transformers_xl.modeling.fast.triton_attention import Launch, Tile, triton_attention


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Use the smallest tiles, so that short inputs span several, and count the launches."""
    launched, launch = [], Launch.run

    def with_small_tiles(self, kernel, *arguments):
        launched.append(kernel)
        launch(self._replace(tiles=(Tile(16, 4, 2),) * 3), kernel, *arguments)

    monkeypatch.setattr(Launch, "run", with_small_tiles)
    return launched


def operands(mask, dtype=torch.float32, directions=1):
    heads, width = 1, 5
    by_key = [torch.randn(2, heads, mask.key_len, width) for _ in range(2)]
    positions = torch.randn(directions, heads, mask.key_len + (2 if mask.causal else mask.segment_len + 1), width)
    biases = [
        torch.randn(heads, width),
        torch.randn(heads, width),
        torch.randn(heads, width),
        torch.randn(2, heads, width),
    ]
    tensors = [
        tensor.to(dtype).requires_grad_()
        for tensor in (torch.randn(2, heads, mask.segment_len, width), *by_key, positions, *biases)
    ]
    return tensors, (*tensors[:4], Biases(*tensors[4:]))


def with_gradients(output, tensors):
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return [
        tensor.float()
        for tensor in (output, *torch.autograd.grad((output * weights).sum(), tensors, materialize_grads=True))
    ]


@pytest.mark.parametrize("seed", range(16))
def test_the_kernels_equal_the_naive_attention(seed, launches):
    torch.manual_seed(seed)
    memory_len, length, on = int(torch.randint(30, ())), int(torch.randint(2, 40, ())), (torch.rand(7) < 0.5).tolist()
    mask = Mask(
        memory_len,
        length,
        torch.device("cpu"),
        causal=on[0],
        window=9 if on[0] and on[1] else None,
        query_windows=torch.randint(10, (2, length + 1)) if on[0] and on[1] and on[6] else None,
        key_mask=torch.rand(2, memory_len + length) < 0.7 if on[2] else None,
        segment_ids=torch.randint(3, (2, memory_len + length)) if on[3] else None,
        perm_mask=torch.rand(2, length, length) < 0.9 if on[4] else None,
        sees_self=on[5],
    )
    tensors, inputs = operands(mask, directions=1 + seed % 2)
    actual, expected = (
        with_gradients(core(*inputs, mask, 0.0)[0], tensors) for core in (triton_attention, naive_attention)
    )
    close(actual, expected)
    assert len(launches) == 3


def test_half_precision():
    mask = Mask(7, 20, torch.device("cpu"), segment_ids=torch.randint(2, (2, 27)))
    results = []
    for core, dtype in ((triton_attention, torch.float16), (naive_attention, torch.float32)):
        torch.manual_seed(0)
        tensors, inputs = operands(mask, dtype)
        results.append(with_gradients(core(*inputs, mask, 0.0)[0], tensors))
    assert all((actual - expected).norm() < 0.01 * expected.norm() for actual, expected in zip(*results, strict=True))


def test_dropout_is_the_same_in_both_passes():
    mask = Mask(0, 20, torch.device("cpu"))
    tensors, inputs = operands(mask)

    def dropped(values):
        torch.manual_seed(1)
        return triton_attention(*inputs[:2], values, *inputs[3:], mask, 0.3)[0]

    # One-hot values read the dropped weights out, five keys at a time.
    kept = (
        torch.cat([dropped(columns.expand(2, 1, -1, -1)) for columns in torch.eye(20).split(5, dim=1)], dim=-1)[:, None]
        != 0
    )
    assert 0.65 < kept.float().mean() < 0.75 and not torch.equal(kept[0], kept[1])
    expected = (naive_attention(*inputs, mask, 0.0)[1] * kept / 0.7)[:, 0] @ tensors[2][:, 0]
    close(with_gradients(dropped(tensors[2]), tensors), with_gradients(expected, tensors))


@pytest.mark.parametrize("seed", [2, 3, 12])
def test_whole_models(seed, launches):
    model, segments = random_case(seed)
    close(run(model, segments, "triton"), run(model, segments, "eager"), 5e-5)
    assert launches


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_operator(dropout):
    mask = Mask(3, 9, torch.device("cpu"), causal=True, window=5, segment_ids=torch.randint(2, (2, 12)))
    check_operator(triton_attention, *operands(mask)[1], mask, dropout)


def test_a_compiled_model_keeps_the_kernel(launches):
    model = tiny(xl.XLNetModel, n_layer=1, use_mems_train=True, attn_implementation="triton")
    check_compiled(model, "eager", lengths=(7, 9))
    assert len(launches) == 6
