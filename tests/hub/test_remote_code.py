"""The one file of code that is saved beside a Transformer-XL."""

import importlib.util
import json
import sys

import pytest
from helpers import TRANSFO_XL, close, tiny, tokens

import transformers_xl as xl
from transformers_xl.modeling.remote_code import joined_source


def code_in(folder):
    return {file.name for file in folder.glob("*.py")}


def auto_map(folder):
    return json.loads((folder / "config.json").read_text())["auto_map"]


def imported(file, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"saved_{file.stem}", file)
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def test_the_saved_code_computes_the_same_and_saves_itself(tmp_path, monkeypatch, without_kernels):
    model, ids, first, second = tiny(xl.TransfoXLLMHeadModel), tokens(2, 6), tmp_path / "first", tmp_path / "second"
    model.save_pretrained(first)
    code = imported(first / "modeling_transfo_xl.py", monkeypatch)
    assert all(hasattr(code, entry.split(".")[1]) for entry in auto_map(first).values())
    code.TransfoXLLMHeadModel.register_for_auto_class("AutoModelForCausalLM")  # As the Auto classes do.
    remote = code.TransfoXLLMHeadModel.from_pretrained(first)
    close(remote(ids, mems=remote(ids).mems).logits, model(ids, mems=model(ids).mems).logits, 0)
    close(remote.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3), 0)
    remote.save_pretrained(second)
    assert code_in(first) == code_in(second) == {"modeling_transfo_xl.py"} and auto_map(first) == auto_map(second)
    assert len({(folder / "modeling_transfo_xl.py").read_text() for folder in (first, second)}) == 1
    with pytest.raises(ValueError, match="Triton.*import transformers_xl"):
        code.TransfoXLModel.from_pretrained(first, attn_implementation="triton")


def test_a_user_s_files_are_never_overwritten(tmp_path):
    own = ["layers.py", "modeling_transfo_xl.py", "heads_transfo_xl.py"]
    for name in own:
        (tmp_path / name).write_text("mine = True")
    for _ in range(2):
        tiny(xl.TransfoXLModel).save_pretrained(tmp_path)
    assert all((tmp_path / name).read_text() == "mine = True" for name in own)
    assert code_in(tmp_path) == {*own, "modeling_transfo_xl_2.py"}
    assert auto_map(tmp_path)["AutoModel"] == "modeling_transfo_xl_2.TransfoXLModel"


def test_a_subclass_ships_its_own_code(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import transformers_xl as xl\n"
        "class MyModel(xl.TransfoXLModel): ...\n"
        "class MyConfig(xl.TransfoXLConfig): model_type = 'mine'\n"
    )
    mine, folder = imported(tmp_path / "mine.py", monkeypatch), tmp_path / "model"
    mine.MyModel.register_for_auto_class()
    mine.MyModel(xl.TransfoXLConfig(**TRANSFO_XL)).save_pretrained(folder)
    assert code_in(folder) == {"mine.py", "modeling_transfo_xl.py"}
    assert auto_map(folder)["AutoModel"] == "saved_mine.MyModel"
    mine.MyConfig.register_for_auto_class()
    mine.MyConfig(auto_map=auto_map(folder)).save_pretrained(tmp_path / "config")
    assert auto_map(tmp_path / "config") == {"AutoModel": "saved_mine.MyModel", "AutoConfig": "saved_mine.MyConfig"}


@pytest.mark.parametrize(
    "source, message",
    [
        ("def helper(): ...", "`helper` is also defined in"),
        ("if True:\n    LIMIT, other = 1, 2", "`LIMIT` is also defined in"),
        ("import copy", "`copy` is also copy.copy"),
        ("def filter(): ...", "builtin"),
        ("from .other import helper as renamed", "plain definitions"),
        ("from .other import *", "plain definitions"),
        ("from . import other", "top-level import"),
        ("def late():\n    from .other import helper", "top-level import"),
        ("from __future__ import annotations", "top-level import"),
        ("from .entry import anything", "imports itself"),
    ],
)
def test_what_cannot_be_joined_is_refused(source, message, tmp_path):
    (tmp_path / "other.py").write_text("from copy import copy\nLIMIT = 3\ndef helper(): ...\n")
    (tmp_path / "entry.py").write_text(f"from .other import helper\n{source}\n")
    with pytest.raises(ValueError, match=message):
        joined_source(tmp_path / "entry.py")
