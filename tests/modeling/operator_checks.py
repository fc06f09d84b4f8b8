"""Checks of attention as a custom operator, for either kernel."""

import copy
from unittest.mock import patch

import torch
from helpers import close, padded, tokens

import transformers_xl as xl
from transformers_xl.modeling.fast import fused_attention


def check_operator(attend, *arguments):
    """PyTorch's own checks, on what `attend` passes to the operator in a graph. Its result must be the eager one."""
    operator = fused_attention.attention
    torch.manual_seed(0)
    expected = attend(*arguments)
    with patch.object(fused_attention, "attention", wraps=operator) as spy, patch.object(fused_attention, "is_tracing"):
        torch.manual_seed(0)
        close(attend(*arguments), expected, 0)
    inputs, *others = spy.call_args.args
    torch.library.opcheck(operator, ([tensor.detach().requires_grad_() for tensor in inputs], *others))


def check_compiled(model, backend, lengths):
    """One dynamic graph gives the plain path's outputs and gradients at all lengths, with padding and `mems`."""
    torch.compiler.reset()
    plain, compiled = copy.deepcopy(model), torch.compile(model.train(), fullgraph=True, dynamic=True, backend=backend)
    plain.train().set_attn_implementation("eager")
    for index, length in enumerate(lengths):
        # Triton's kernel has no form for padding after a memory. In the last call, one row's memory is empty.
        has_padding, states = model.config._attn_implementation != "triton", [torch.randn(11 + index, 3, 24)]
        inputs = (
            padded([tokens(length), tokens(length), tokens(4)], "left")
            if has_padding
            else {"input_ids": tokens(3, length)}
        )
        if has_padding:
            is_token = (torch.arange(3)[:, None] >= (length == lengths[-1])).repeat(1, 11 + index)
            inputs["mems"] = xl.Memory(states, is_token)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            outputs = compiled(**inputs)[0], plain(**inputs)[0]
        gradients = [
            torch.autograd.grad(output.sin().mean(), list(own.parameters()), materialize_grads=True)
            for output, own in zip(outputs, (model, plain), strict=True)
        ]
        close(*outputs)
        close(*gradients)
