"""Tiny models and other things that several test files need."""

import json
import os
import random
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from torch.utils.flop_counter import FlopCounterMode

import transformers_xl as xl
from transformers_xl.modeling.xlnet.projections import use_linear_layers

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
VOCAB = 61
XLNET = {"vocab_size": VOCAB, "d_model": 24, "n_layer": 3, "n_head": 4, "d_inner": 38, "mem_len": 16}
TRANSFO_XL = {**XLNET, "d_embed": 20, "d_head": 5, "cutoffs": [11, 30], "div_val": 2, "clamp_len": -1}


def unavailable(reason):
    """Skip, except in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") and (ROOT.parent / "shared").exists() else pytest.skip)(reason)


def shared(path):
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        unavailable(f"needs the data in ../shared/data/{path}")
    return found


def randomise(model, seed=0):
    """Weights large enough for every term to matter."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            is_gain = name.lower().replace("_", "").endswith("layernorm.weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.25 + is_gain)
    return model.eval()


def tiny(cls, **options):
    if cls.__name__.startswith("XLNet"):
        config = xl.XLNetConfig(**{**XLNET, "dropout": 0.0, "summary_last_dropout": 0.0, **options})
    else:
        config = xl.TransfoXLConfig(**{**TRANSFO_XL, "dropout": 0.0, **options})
    return randomise(cls(config))


def tokens(*shape):
    return torch.randint(9, VOCAB, shape)


def padded(rows, side, length=None):
    """`input_ids` and `attention_mask` for rows of different lengths."""
    length = length or max(map(len, rows))
    ids, mask = torch.full((len(rows), length), 5), torch.zeros(len(rows), length, dtype=torch.long)
    for index, row in enumerate(rows):
        span = slice(length - len(row), length) if side == "left" else slice(0, len(row))
        ids[index, span], mask[index, span] = row, 1
    return {"input_ids": ids, "attention_mask": mask}


def layers_of(model):
    return getattr(model.base_model, "layer", None) or model.base_model.layers


@contextmanager
def rows_projected(model):
    """The lengths of the inputs from which the first layer makes keys. The hook puts the model on the plain path."""
    first, rows = layers_of(model)[0], []
    if model.config.model_type == "xlnet":
        use_linear_layers(first.rel_attn)
    layer = first.rel_attn.k if model.config.model_type == "xlnet" else first.dec_attn.qkv_net
    with layer.register_forward_hook(lambda module, inputs, output: rows.append(inputs[0].shape[1])):
        yield rows


def dense_flops(call):
    """The arithmetic of the matmuls with a weight. Attention's are batched, or in a kernel of their own."""
    with FlopCounterMode(display=False) as counter, torch.backends.mkldnn.flags(enabled=False):
        call()
    return sum(counter.get_flop_counts()["Global"].get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def expected_arrays(case):
    arrays = {name: torch.from_numpy(array) for name, array in np.load(REFERENCE / case / "expected.npz").items()}
    return {name: array.long() if array.dtype == torch.int32 else array for name, array in arrays.items()}


def case_json(case, name="case.json"):
    return json.loads((REFERENCE / case / name).read_text(encoding="utf-8"))


def batch_first(mems):
    return torch.stack(mems).transpose(1, 2)


def run_cli(capsys, *arguments):
    """Run a command in this process, and return what it prints with --json."""
    from transformers_xl.cli import main

    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err[-2000:]
    return json.loads(capsys.readouterr().out)


def cli_error(capsys, *arguments):
    """Run a command that must fail, and return its message."""
    from transformers_xl.cli import main

    capsys.readouterr()
    assert main(list(map(str, arguments))) != 0
    captured = capsys.readouterr()
    assert not captured.out and "Traceback" not in captured.err
    return captured.err.strip().splitlines()[-1]


def python(*arguments, processes=1, check=True, cwd=None, **environment):
    """Run Python, or `torchrun` on loopback, and return the finished process."""
    launcher = []
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, *map(str, arguments)]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: str(value) for name, value in environment.items()},
    }
    finished = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=600)
    assert not check or finished.returncode == 0, finished.stderr[-6000:]
    return finished


def story(lines, seed=0):
    """Text with something to learn: sentences from a small grammar, in documents."""
    draw = random.Random(seed)
    parts = [
        ["the miller", "a visitor", "the town", "her daughter"],
        ["sold", "saw", "carried", "wanted"],
        ["flour", "the old wheel", "coal", "a book"],
        ["in 1901 .", "near the bridge .", "again .", "."],
    ]
    return "".join("\n" if line % 9 == 8 else " ".join(map(draw.choice, parts)) + "\n" for line in range(lines))


def saved_with_tokenizer(cls, folder, **options):
    """A tiny model with random weights, and a tokenizer that fits it."""
    if cls.__name__.startswith("XLNet"):
        tokenizer = xl.XLNetTokenizer(REFERENCE / "spiece.model")
    else:
        tokenizer = xl.TransfoXLTokenizer.from_text(story(200).splitlines())
        options = {"cutoffs": [5, 12], **options}
    tiny(cls, vocab_size=len(tokenizer), **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def hub_model(name):
    """The folder of a model from the Hub, or a skip."""
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "*.pkl", "model.safetensors"])
    except Exception as error:
        unavailable(f"{name} is out of reach: {error}")


@contextmanager
def stock_xlnet():
    """The Auto classes as they are without our import."""
    xl.restore_stock_xlnet()
    try:
        yield
    finally:
        xl.register()
