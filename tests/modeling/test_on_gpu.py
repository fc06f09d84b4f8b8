"""The models on a CUDA GPU."""

import copy
import warnings

import pytest
import torch
from every_head import HEADS, labelled
from helpers import close, padded, tiny, tokens
from on_gpu import DEVICE, IS_REHEARSAL, MARKS, data_parallel, on_device
from random_cases import random_case, run

import transformers_xl as xl

pytestmark = MARKS
LANGUAGE_MODELS = [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel]
BASE_MODELS = [xl.TransfoXLModel, xl.XLNetModel]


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lengths", [(7, 1, 1, 13), (33, 131, 1)], ids=str)
@pytest.mark.parametrize("cls", BASE_MODELS)
def test_16_bit_weights_at_odd_lengths_are_as_close_as_the_plain_path(cls, lengths, dtype):
    """CUDA's attention kernels need aligned tensors, which an odd length of the segment or of the memory can break."""
    narrow = tiny(cls, n_layer=2, d_head=8, mem_len=21, use_mems_train=True).to(DEVICE, dtype)
    segments = [on_device(padded([tokens(length), tokens(max(1, length - 2))], "left")) for length in lengths]

    def flat(model, attention):
        outputs, _, gradients = run(model, segments, attention)
        with torch.no_grad():
            cached = run(model, segments, attention)[0]
        groups = outputs, cached, gradients.values()
        return [torch.cat([part.detach().float().flatten() for part in group]) for group in groups]

    results = flat(copy.deepcopy(narrow).float(), "eager"), flat(narrow, "eager"), flat(narrow, "sdpa")
    for exact, naive, ours in zip(*results, strict=True):
        assert (ours - exact).norm() < 2 * (naive - exact).norm()


@pytest.mark.parametrize("cls", HEADS)
@pytest.mark.parametrize("training", [False, True])
def test_data_parallel_computes_each_half_of_the_batch(cls, training, monkeypatch):
    model = tiny(cls).to(DEVICE).train(training)
    inputs = on_device(labelled(cls, padded([tokens(9), tokens(4), tokens(7), tokens(9)], "right")))
    halves = [{name: rows[half] for name, rows in inputs.items()} for half in (slice(2), slice(2, 4))]
    with torch.set_grad_enabled(training):
        actual = data_parallel(model, monkeypatch)(**inputs).loss
        expected = torch.stack([model(**half).loss for half in halves])
    close(actual, expected)
    if training:
        weights = list(model.parameters())
        close(*(torch.autograd.grad(loss.sum(), weights, materialize_grads=True) for loss in (actual, expected)))


@pytest.mark.parametrize("cls", BASE_MODELS)
def test_mems_that_data_parallel_gathered_are_refused(cls, monkeypatch):
    model, ids = data_parallel(tiny(cls).to(DEVICE), monkeypatch), on_device(tokens(4, 5))
    with torch.no_grad(), pytest.raises(ValueError, match="DataParallel has mixed up"):
        model(ids, mems=model(ids).mems)


@pytest.mark.parametrize("cls", BASE_MODELS)
@pytest.mark.parametrize("first, then", [("cpu", DEVICE), (DEVICE, "cpu")], ids=["to the GPU", "to the CPU"])
@pytest.mark.parametrize("way", ["to", "file", "list", "left behind"])
@torch.no_grad()
def test_mems_go_on_after_the_model_has_moved(cls, first, then, way, tmp_path):
    model, prompts, steps = (
        tiny(cls),
        padded([tokens(9), tokens(4)], "left"),
        [tokens(2, 1), tokens(2, 1), tokens(2, 3)],
    )

    def outputs(mems, device):
        for ids in steps:
            output = model(ids.to(device), mems=mems)
            mems = output.mems
            yield output[0].cpu()

    def memory(device):
        """With padding and a KV cache."""
        mems = model.to(device)(**{name: rows.to(device) for name, rows in prompts.items()}).mems
        return model(steps[2].to(device), mems=mems).mems

    expected, mems = list(outputs(memory("cpu"), "cpu")), memory(first)
    model.to(then)
    mems.save(tmp_path / "mems")
    moved = {
        "to": lambda: mems.to(then),
        "file": lambda: xl.Memory.load(tmp_path / "mems", then),
        "list": lambda: [states.to(then) for states in mems],
        "left behind": lambda: mems,
    }[way]()
    close(list(outputs(moved, then)), expected)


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
