"""The checks that need a CUDA GPU: `pytest -m gpu`. TRANSFORMERS_XL_REHEARSE=1 runs their code on the CPU."""

import os
import warnings

import pytest
import torch
from helpers import close, padded, tiny, tokens
from random_cases import random_case, run
from torch.utils import _pytree as pytree

import transformers_xl as xl

IS_REHEARSAL = os.environ.get("TRANSFORMERS_XL_REHEARSE") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs a GPU"),
]
LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]


def on_device(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), tree)


def pair_batch(length):
    batch = padded([tokens(length), tokens(length - 3)], "left")
    return on_device(batch | {"token_type_ids": (torch.arange(length) >= length // 2).long().repeat(2, 1)})


@pytest.mark.parametrize("seed", range(4 if IS_REHEARSAL else 40))
def test_the_fast_path_equals_the_plain_one(seed):
    model, segments = random_case(seed)
    model, segments = model.to(DEVICE), on_device(segments)
    expected = run(model, segments, "eager")
    close(run(model, segments, "sdpa"), expected)
    with torch.no_grad():
        close(run(model.eval(), segments, "sdpa"), expected[:2])


@pytest.mark.parametrize("attention, length", [("sdpa", 128), ("sdpa", 203), ("triton", 203)])
def test_bfloat16_is_as_close_as_naive_attention_in_bfloat16(attention, length):
    """Lengths that are multiples of 8 take other paths through PyTorch's kernels."""
    if IS_REHEARSAL and attention == "triton":
        pytest.skip("test_triton.py rehearses these kernels")
    model, inputs = tiny(xl.XLNetModel, n_layer=1, d_head=64).to(DEVICE), [pair_batch(length)]

    def flat(kernel, is_half):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_half):
            outputs, _, gradients = run(model, inputs, kernel)
        return outputs[0].detach().float(), torch.cat([gradient.flatten() for gradient in gradients.values()])

    for exact, naive, ours in zip(flat("eager", False), flat("eager", True), flat(attention, True), strict=True):
        assert (ours - exact).norm() < 2 * (naive - exact).norm()


@pytest.mark.parametrize("mem_len", [16, 1000])
@pytest.mark.parametrize("cls", LANGUAGE_MODELS)
def test_the_cuda_graph_decodes_as_plain_calls_do(cls, mem_len):
    model, inputs = tiny(cls, mem_len=mem_len, zero_init_mems=False, eos_token_id=None).to(DEVICE), pair_batch(9)
    options = {"max_new_tokens": 9 if IS_REHEARSAL else 300, "return_dict_in_generate": True, "output_logits": True}
    plain, graphed = (model.generate(**inputs, **options, cache_implementation=kind) for kind in (None, "static"))
    close((graphed.logits, list(graphed.mems)), (plain.logits, list(plain.mems)))


def synchronisations(call):
    """Those that PyTorch itself reports."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode = (lambda mode: None) if IS_REHEARSAL else torch.cuda.set_sync_debug_mode
        set_mode("warn")
        try:
            call()
        finally:
            set_mode("default")
    return [f"{warning.filename}:{warning.lineno}" for warning in caught if "synchronizing" in str(warning.message)]


@pytest.mark.parametrize("cls", [xl.XLNetForSequenceClassification, xl.TransfoXLLMHeadModel])
@pytest.mark.parametrize("training", [False, True])
def test_a_call_synchronises_at_most_once(cls, training):
    model, inputs = tiny(cls).to(DEVICE).train(training), pair_batch(9)
    inputs["labels"] = inputs["attention_mask"][:, 0] if "XLNet" in cls.__name__ else inputs.pop("token_type_ids")
    with torch.set_grad_enabled(training):
        mems = model(**inputs).mems
        assert len(synchronisations(lambda: model(**inputs, mems=mems))) <= 1


def test_a_wrong_id_leaves_the_gpu_usable():
    model = tiny(xl.XLNetModel).to(DEVICE)
    with pytest.raises(ValueError, match="input_ids holds 999"):
        model(on_device(torch.tensor([[9, 999]])))
    assert model(on_device(tokens(1, 3)))[0].isfinite().all()


def test_only_the_position_weights_can_be_trained():
    model, gradients = tiny(xl.XLNetModel, n_layer=1, d_head=16).to(DEVICE).requires_grad_(False), []
    model.layer[0].rel_attn.r.requires_grad_(True)
    inputs = [pair_batch(16)]
    for attention in ("sdpa", "eager"):
        gradients.append(run(model, inputs, attention)[2])
    close(*gradients)
