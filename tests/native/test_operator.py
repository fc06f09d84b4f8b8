"""The C++ attention as a custom operator, which compiled code keeps and exported code does not."""

import pytest
import torch
from attention_cases import attention_case
from helpers import close, tiny, tokens
from operator_checks import check_compiled, check_operator

import transformers_xl as xl
from transformers_xl.modeling.attention.masks import Mask, with_resets
from transformers_xl.modeling.attention.relative import Biases
from transformers_xl.modeling.checks import HostCopy
from transformers_xl.native import library
from transformers_xl.native.attention import native_attention

pytestmark = pytest.mark.parametrize("kernels", library.instruction_sets()[:1], indirect=True)


@pytest.mark.parametrize("seed", range(4))
def test_the_operator(seed, kernels):
    inputs, mask = attention_case(seed, longest=60)
    by_head = [tensor.to(torch.bfloat16 if seed == 3 else torch.float32) for tensor in inputs[:4]]
    check_operator(native_attention, *by_head, Biases(*inputs[4:]), mask, 0.3 * (seed % 2))


@pytest.mark.slow
@pytest.mark.parametrize("cls, backend", [(xl.TransfoXLModel, "eager"), (xl.XLNetModel, "inductor")])
def test_a_compiled_model_keeps_the_kernel(cls, backend, kernels):
    check_compiled(tiny(cls, n_layer=1, mem_len=6), backend, lengths=(7, 19, 37))
    # Transformer-XL's row without a memory starts from zero states, for which the operator takes blocked attention.
    assert kernels == ["attention_forward", "attention_backward"] * (2 if cls is xl.TransfoXLModel else 3)


@pytest.mark.slow
def test_compiled_training_with_dropout_and_checkpointing_has_linear_memory(kernels):
    torch.compiler.reset()
    model = tiny(xl.XLNetModel, n_layer=1, dropout=0.1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")

    def largest_allocation(length):
        with torch.profiler.profile(profile_memory=True) as profile:
            compiled(tokens(2, length))[0].sin().sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    compiled(tokens(2, 50))[0].sum().backward()
    assert largest_allocation(2000) < 2.2 * largest_allocation(1000)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_exports_traces_and_transforms_keep_the_plain_operators(kernels):
    torch.compiler.reset()
    model, ids = tiny(xl.XLNetModel, n_layer=1, mem_len=0, return_dict=False), tokens(2, 5)
    assert "transformers_xl" not in xl.export(model).graph_module.code
    torch.jit.trace(model, ids, check_trace=False)
    gradient = torch.func.grad(lambda embeds: model(inputs_embeds=embeds)[0].sin().sum())
    embeds = torch.randn(2, 5, 24)
    close(torch.compile(gradient, backend="eager")(embeds), gradient(embeds))
    assert not kernels


def test_the_operator_repeats_its_dropout_for_a_row_that_starts_from_zero_states(kernels):
    flags = HostCopy(torch.tensor([[False, False, True, False, False]]))
    mask = with_resets(Mask(3, 5, torch.device("cpu"), causal=True), flags, 3, False)
    largest, smallest = mask.distance_range
    queries, keys, values, position_keys = (torch.randn(1, 2, count, 4) for count in (5, 9, 9, largest - smallest + 1))
    values.requires_grad_()
    attend = torch.compile(native_attention, fullgraph=True, backend="eager")
    output = attend(queries, keys, values, position_keys, Biases(*torch.randn(2, 2, 4)), mask, 0.5)
    # The output is linear in the values, so this holds only if both passes drop the same weights.
    close((torch.autograd.grad(output.sum(), values)[0] * values).sum(), output.sum())
    assert output.any() and not any(name.startswith("attention") for name in kernels)
