"""What makes a GPU wait for the host, counted without one: kernel launches and synchronisations."""

import sys
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from every_head import HEADS, labelled
from helpers import close, padded, tiny, tokens
from random_cases import random_case, run
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import transformers_xl as xl
from transformers_xl.modeling.fast import blocked_attention, fast_modules, plan

aten = torch.ops.aten
NO_KERNEL = {aten._unsafe_view, aten.empty, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.promote_types}
READS = {"item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or operator.overloadpacket in NO_KERNEL):
            self.counts[operator.__name__] += 1
        return operator(*args, **(kwargs or {}))


class AsOnCuda(TorchFunctionMode):
    """On the meta device, these two would be taken apart. CUDA has one kernel for each."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return aten._scaled_dot_product_efficient_attention(*args[:4], True, args[4], **kwargs)[0]
        if function is F.dropout and kwargs.get("training") and kwargs["p"]:
            return aten.native_dropout(args[0], kwargs["p"], True)[0]
        return function(*args, **kwargs)


@pytest.mark.parametrize("training, limit", [(False, 260), (True, 850)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 128), (16, 512)])
def test_a_classifier_launches_few_kernels(training, limit, dtype, shape):
    with torch.device("meta"):
        config = xl.XLNetConfig(d_model=768, n_head=12, d_inner=3072, n_layer=12, mem_len=None)
        model, ids = xl.XLNetForSequenceClassification(config).to(dtype), torch.ones(shape, dtype=torch.long)
    with torch.set_grad_enabled(training), AsOnCuda(), Launches() as launches:
        output = model.train(training)(ids, ids, token_type_ids=ids, labels=ids[:, 0] if training else None)
        if training:
            output.loss.backward()
    assert 150 < launches.counts.total() <= limit, launches.counts


@pytest.mark.parametrize("seed", range(30))
def test_merged_projections_change_nothing(seed, monkeypatch):
    model, segments = random_case(seed)
    monkeypatch.setattr(plan, "is_large", lambda *_: True)
    monkeypatch.setattr(
        plan, "with_faster_layers", lambda layers, _, segment: fast_modules.with_merged_weights(layers, segment)
    )
    close(run(model, segments, "sdpa"), run(model, segments, "eager"), 5e-5)


@contextmanager
def reads():
    """Each time that the package's own code reads a tensor's values. On a GPU, each would be a synchronisation."""
    found = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_mask_index = function is torch.Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool
            if getattr(function, "__name__", "") in READS or is_mask_index:
                caller = sys._getframe(1)
                if caller.f_globals["__name__"].startswith("transformers_xl"):
                    found.append(f"{caller.f_code.co_name}:{caller.f_lineno}")
            return function(*args, **(kwargs or {}))

    # Blocked attention's check for an overflow runs only on a CPU.
    with Reads(), patch.object(blocked_attention, "has_values", return_value=False):
        yield found


@pytest.mark.parametrize("cls", HEADS)
@pytest.mark.parametrize("training", [False, True])
def test_a_head_with_labels_synchronises_once(cls, training):
    model, inputs, mems = (
        tiny(cls, use_mems_train=True).train(training),
        labelled(cls, padded([tokens(9), tokens(4)], "right")),
        None,
    )
    for _ in range(2):
        with torch.set_grad_enabled(training), reads() as found:
            mems = model(**inputs, mems=mems).mems
        assert len(found) == 1, found


@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_any_call_synchronises_once(seed):
    (model, segments), mems = random_case(seed), None
    for inputs in segments:
        with reads() as found:
            mems = model.eval()(**inputs, mems=mems).mems
        assert len(found) == 1, found
        mems = (mems, list(mems))[seed // 2 % 2] if seed % 2 else mems  # Read, and then passed whole or as a list.


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"return_dict_in_generate": True}], ids=str)
def test_a_generated_token_does_not_synchronise(cls, options):
    model, inputs, counts = tiny(cls, eos_token_id=None), padded([tokens(5), tokens(2)], "left"), []
    for length in (2, 40):
        with reads() as found:
            model.generate(**inputs, max_new_tokens=length, **options)
        counts.append(len(found))
    assert 1 <= counts[1] <= counts[0], found


def test_frozen_projections_with_dropout_avoid_pytorch_s_attention_kernel():
    """On Apple's MPS it refuses dropout unless the queries, the keys or the values need a gradient."""

    class AsOnMps(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.scaled_dot_product_attention:
                assert not args[4] or any(tensor.requires_grad for tensor in args[:3])
            return function(*args, **(kwargs or {}))

    model = tiny(xl.XLNetForSequenceClassification, dropout=0.1).to("meta").train()
    for frozen in (model.transformer.word_embedding, *model.transformer.layer[:2]):
        frozen.requires_grad_(False)
    with AsOnMps():
        model(tokens(2, 8).to("meta")).logits.sum().backward()
    assert model.transformer.layer[2].rel_attn.q.grad is not None
