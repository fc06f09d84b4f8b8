"""What users stored with 28ec0ee opens, and computes what it computed then."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import close
from safetensors.torch import load_file
from transformers import AutoTokenizer

import transformers_xl as xl

STORED = Path(__file__).with_name("format-3")
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
ARRAYS = load_file(STORED / "expected.safetensors")
LANGUAGE_MODELS = ["TransfoXLLMHeadModel", "XLNetLMHeadModel"]


def load(name, suffix=""):
    return getattr(xl, EXPECTED["models"][name]).from_pretrained(STORED / f"{name}{suffix}")


def logits_agree(model, name, expected, **more):
    """From text to logits. What a language model answers at a padded position means nothing."""
    tokenizer = AutoTokenizer.from_pretrained(STORED / name)
    inputs = tokenizer(EXPECTED["texts"], padding=True, padding_side="right", return_tensors="pt")
    real = inputs.attention_mask.bool() if name in LANGUAGE_MODELS else slice(None)
    with torch.no_grad():
        close(model(**inputs, **more).logits[real], ARRAYS[f"{name}/{expected}"][real])


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_folders(name, tmp_path):
    model = load(name)
    logits_agree(model, name, "output")
    model.save_pretrained(tmp_path)
    logits_agree(type(model).from_pretrained(tmp_path), name, "output")


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, "XLNetForSequenceClassification"])
def test_state_dicts_and_int8_folders(name):
    model = load(name)
    fresh = type(model)(model.config).eval()
    fresh.load_state_dict(torch.load(STORED / name / "state_dict.pt"))
    logits_agree(fresh, name, "output")
    logits_agree(load(name, "-int8"), name, "int8")


def test_an_adapter():
    name = "XLNetForSequenceClassification"
    logits_agree(peft.PeftModel.from_pretrained(load(name), STORED / f"{name}-lora"), name, "with_adapter")


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_mems(name):
    for mems in (torch.load(STORED / name / "mems.pt"), xl.Memory.load(STORED / name / "mems.safetensors")):
        logits_agree(load(name), name, "with_mems", mems=mems)


def test_a_tokenizer_with_cut_words():
    assert AutoTokenizer.from_pretrained(STORED / "cut-tokenizer")(EXPECTED["texts"]).input_ids == EXPECTED["cut_ids"]


@pytest.mark.parametrize("folder, job", EXPECTED["jobs"].items())
def test_runs_resume(folder, job, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.parent, tmp_path / "stored") / STORED.name)
    getattr(xl, job)(output_dir=folder, resume_from_checkpoint=True)
    expected = {key.removeprefix(f"{folder}/"): ARRAYS[key] for key in ARRAYS if key.startswith(f"{folder}/")}
    close(load_file(f"{folder}/model.safetensors"), expected)
