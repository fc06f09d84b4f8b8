"""What users stored with 68f280e opens, and computes what it computed then."""

import json
import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import close
from safetensors.torch import load_file
from transformers import AutoTokenizer

import transformers_xl as xl

STORED = Path(__file__).parent
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
ARRAYS = load_file(STORED / "expected.safetensors")


def inputs_of(name):
    keys = ("input_ids", "attention_mask", "token_type_ids")
    return {key: ARRAYS[f"{name}/{key}"] for key in keys if f"{name}/{key}" in ARRAYS}


def model_of(name):
    model, report = getattr(xl, name).from_pretrained(STORED / name, output_loading_info=True)
    assert not any(report.values()), report
    return model


def close_where_real(actual, expected, name):
    """What a language model answers at a padded position means nothing."""
    real = ARRAYS[f"{name}/attention_mask"].bool() if name.endswith("LMHeadModel") else slice(None)
    close(actual[real], expected[real])


@pytest.mark.parametrize("name, field", EXPECTED["fields"].items())
def test_models(name, field, tmp_path):
    model = model_of(name)
    close_where_real(model(**inputs_of(name))[field], ARRAYS[f"{name}/output"], name)
    model.save_pretrained(tmp_path)
    close(load_file(tmp_path / "model.safetensors"), load_file(STORED / name / "model.safetensors"), 0)


@pytest.mark.parametrize("name, ids", EXPECTED["input_ids"].items())
def test_tokenizers(name, ids, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(STORED / name)
    assert type(tokenizer) in (xl.TransfoXLTokenizer, xl.XLNetTokenizer)
    assert tokenizer(EXPECTED["texts"])["input_ids"] == ids
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(EXPECTED["texts"])["input_ids"] == ids


def test_a_tokenizer_saved_from_the_hubs_pickle_is_mended():
    tokenizer = AutoTokenizer.from_pretrained(STORED / "latin-1-tokenizer")
    assert tokenizer.encode_lines(["the café – à 東京"]) == [[1, 4, 3, 5, 6, 0]]
    assert tokenizer.decode([1, 4]) == "the café"


@pytest.mark.parametrize("name", ["TransfoXLForSequenceClassification", "XLNetForSequenceClassification"])
def test_adapters(name):
    adapted = peft.PeftModel.from_pretrained(model_of(name), STORED / f"{name}-lora")
    close(adapted(**inputs_of(name)).logits, ARRAYS[f"{name}/with_adapter"])


@pytest.mark.parametrize("name", ["TransfoXLLMHeadModel", "XLNetLMHeadModel"])
@torch.no_grad()
def test_mems(name):
    model, folder = model_of(name), STORED / name
    for mems in (pickle.loads((folder / "mems.pkl").read_bytes()), torch.load(folder / "mems.pt", weights_only=False)):
        assert isinstance(mems, xl.Memory)
        close_where_real(model(**inputs_of(name), mems=mems).logits, ARRAYS[f"{name}/with_mems"], name)


@pytest.mark.parametrize("job", EXPECTED["jobs"])
def test_runs_resume(job, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    run = EXPECTED["jobs"][job]
    getattr(xl, job)(output_dir=job, resume_from_checkpoint=True, **run["options"])
    history = json.loads(Path(job, "checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert history[:2] == json.loads((STORED / job / "checkpoint-2/trainer_state.json").read_text())["log_history"][:2]
    assert [step["loss"] for step in history if "loss" in step] == pytest.approx(run["losses"], abs=1e-4)
    assert {int(state["step"]) for state in torch.load(f"{job}/checkpoint-4/optimizer.pt")["state"].values()} == {4}
    close(load_file(f"{job}/model.safetensors"), load_file(STORED / job / "checkpoint-2/model.safetensors"), 1e-6)
