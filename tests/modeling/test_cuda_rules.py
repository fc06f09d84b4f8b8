"""What CUDA's kernels demand, checked without a card on tensors that have a device and a layout, but no values."""

import itertools

import pytest
import torch
from helpers import TRANSFO_XL, XLNET
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

import transformers_xl as xl

SIZES = {"n_head": 2, "d_head": 8, "n_layer": 2}
CASES = {
    "transfo-xl": (xl.TransfoXLLMHeadModel, {"untie_r": False, "pre_lnorm": True}),
    "transfo-xl-plain": (xl.TransfoXLLMHeadModel, {"same_length": False, "zero_init_mems": False, "dropatt": 0.1}),
    "transfo-xl-classifier": (xl.TransfoXLForSequenceClassification, {"window_follows_memory": True}),
    "xlnet": (xl.XLNetLMHeadModel, {"use_mems_train": True, "bi_data": True}),
    "xlnet-classifier": (xl.XLNetForSequenceClassification, {"use_mems_train": True}),
}


class AttentionRules(TorchFunctionMode):
    """torch's `preprocess_mask` copies a mask whose strides are no multiples of 8, but never looks at its address."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            self.calls += 1
            queries, _, _, mask = args[:4]
            assert {tensor.dtype for tensor in args[:4]} == {queries.dtype} and mask.shape[:3] == queries.shape[:3]
            for tensor in args[:4]:
                assert tensor.stride(-1) == 1 or tensor.shape[-1] == 1
                assert tensor.storage_offset() * tensor.element_size() % 16 == 0
            assert all(stride % 8 == 0 for tensor in args[:3] for stride in tensor.stride()[:-1])
        return function(*args, **(kwargs or {}))


def built(case, device, dtype=torch.float32):
    cls, options = CASES[case]
    is_xlnet = cls.__name__.startswith("XLNet")
    config = (
        xl.XLNetConfig(**XLNET | SIZES | options) if is_xlnet else xl.TransfoXLConfig(**TRANSFO_XL | SIZES | options)
    )
    with torch.device("meta"):
        model = cls(config).to(dtype)
    for module in model.modules():
        place(module, device)
    return model


def place(module, device):
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, torch.nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device=device)))


def calls(model, device):
    """Segments of lengths that are and are not multiples of 8, with each kind of mask, then decoding steps."""
    is_xlnet, mems = model.config.model_type == "xlnet", None
    for length, masked in (*itertools.product((8, 16, 5), (False, True)), (1, False), (1, False)):
        ones = torch.ones(2, length, dtype=torch.long, device=device)
        inputs = {"input_ids": ones, "mems": mems if masked or length == 1 else mems and list(mems)}
        if masked:
            inputs |= {"attention_mask": ones, "token_type_ids" if is_xlnet else "resets": ones}
        if is_xlnet and model.can_generate() and (masked or length == 1):
            inputs |= {"target_positions": ones, "perm_mask": torch.ones(2, length, length, device=device)}
        output = model(**inputs)
        mems = output.mems
        yield output


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_attention_gets_aligned_operands_of_one_dtype(case, training, dtype):
    model = built(case, "meta", dtype).train(training)
    with torch.set_grad_enabled(training), AttentionRules() as rules:
        for output in calls(model, "meta"):
            assert output.logits.is_meta
    if training:
        output.logits.sum().backward()
    assert rules.calls >= 12  # Two layers for six segments. The decoder uses plain matmuls.


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_operation_stays_on_one_card(case, training):
    """Fake tensors refuse to mix devices. Only a layer's tensor arguments follow it, as under a `device_map`."""
    cards = torch.device("meta"), torch.device("cpu")

    def moved(card):
        return lambda module, args, kwargs: pytree.tree_map_only(torch.Tensor, lambda t: t.to(card), (args, kwargs))

    model = built(case, "meta").train(training)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        base = model.transformer
        last = (base.layer if hasattr(base, "layer") else base.layers)[-1]
        later = [last, *(child for child in model.children() if child is not base)]
        for module in model.modules():
            place(module, cards[any(module in part.modules() for part in later)])
        for part in later:
            part.register_forward_pre_hook(moved(cards[1]), with_kwargs=True)
        for output in calls(model, cards[0]):
            assert output.logits.device == cards[1] and tuple(states.device for states in output.mems) == cards
