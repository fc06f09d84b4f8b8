"""What `test_long_rows.py` runs on two processes: FSDP, where each needs its own number of segments."""

import copy
from datetime import timedelta

import pytest
import torch
from helpers import close, layers_of, tiny, tokens
from torch import distributed
from torch.distributed.fsdp import fully_shard

import transformers_xl as xl

distributed.init_process_group("gloo", timeout=timedelta(seconds=300))
mesh, rank = distributed.init_device_mesh("cpu", (2,)), distributed.get_rank()


def sharded(model):
    model = copy.deepcopy(model)
    for module in (*layers_of(model), model):
        fully_shard(module, mesh=mesh)
    return model


torch.manual_seed(0)
for cls, options in (
    (xl.TransfoXLLMHeadModel, {}),
    (xl.XLNetLMHeadModel, {"attn_type": "uni"}),
    (xl.XLNetForTokenClassification, {"num_labels": 61}),
):
    whole = tiny(cls, segment_len=5, mem_len=5, n_layer=2, eos_token_id=None, **options).train()
    model = sharded(whole)
    for lengths in ((17, 3), (6, 12), (4, 2)):
        batches = [{"input_ids": tokens(2, length), "labels": tokens(2, length)} for length in lengths]
        model(**batches[rank]).loss.backward()
        (sum(whole(**batch).loss for batch in batches) / 2).backward()
    for weight, expected in zip(model.parameters(), whole.parameters(), strict=True):
        close(weight.grad.full_tensor(), expected.grad)
    if whole.can_generate():
        prompt = [tokens(1, 3), tokens(1, 14)][rank]
        close(*(one.eval().generate(prompt, max_new_tokens=3) for one in (model, whole)))

classifier = sharded(tiny(xl.XLNetForSequenceClassification, segment_len=5))
with pytest.raises(ValueError, match="under FSDP"):  # Also in the process whose input is short.
    classifier(tokens(1, (3, 12)[rank]))
distributed.destroy_process_group()
