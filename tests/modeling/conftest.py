"""Base models with each rule for the memory, as a fixture."""

import pytest
import torch
from helpers import tiny

import transformers_xl as xl

MODELS = {
    "xlnet": (xl.XLNetModel, {}),
    "xlnet-reuse": (xl.XLNetModel, {"reuse_len": 3, "mem_len": 5}),
    "xlnet-uni": (xl.XLNetModel, {"attn_type": "uni", "same_length": True, "mem_len": 6}),
    "transfo-xl": (xl.TransfoXLModel, {"mem_len": 6, "pre_lnorm": True}),
    "transfo-xl-tensorflow": (xl.TransfoXLModel, {"mem_len": 6, "window_follows_memory": True}),
    "transfo-xl-no-window": (xl.TransfoXLModel, {"mem_len": 6, "same_length": False}),
    "transfo-xl-empty": (xl.TransfoXLModel, {"zero_init_mems": False, "window_follows_memory": True}),
}


@pytest.fixture(params=MODELS)
def model(request):
    cls, options = MODELS[request.param]
    with torch.no_grad():
        yield tiny(cls, **options)
