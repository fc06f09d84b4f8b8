"""What users stored with 095639d opens, and computes what it computed then."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from helpers import close
from safetensors.torch import load_file
from transformers import AutoTokenizer, Trainer, TrainingArguments

import transformers_xl as xl

STORED = Path(__file__).with_name("format-2")
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
ARRAYS = load_file(STORED / "expected.safetensors")
LANGUAGE_MODELS = ["TransfoXLLMHeadModel", "XLNetLMHeadModel"]


def logits_agree(model, name, expected, **more):
    """From text to logits. What a language model answers at a padded position means nothing."""
    tokenizer = AutoTokenizer.from_pretrained(STORED / name)
    inputs = tokenizer(EXPECTED["texts"], EXPECTED["pairs"], padding=True, padding_side="right", return_tensors="pt")
    real = inputs.attention_mask.bool() if name in LANGUAGE_MODELS else slice(None)
    with torch.no_grad():
        close(model(**inputs, **more).logits[real], ARRAYS[f"{name}/{expected}"][real])


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, "XLNetForSequenceClassification"])
def test_folders_and_state_dicts(name):
    model = getattr(xl, name).from_pretrained(STORED / name)
    logits_agree(model, name, "output")
    fresh = type(model)(model.config).eval()
    quantized = xl.quantize(fresh)
    fresh.load_state_dict(torch.load(STORED / name / "state_dict.pt"))
    logits_agree(fresh, name, "output")
    quantized.load_state_dict(torch.load(STORED / name / "int8.pt"))
    logits_agree(quantized, name, "int8")


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_mems(name):
    model, folder = getattr(xl, name).from_pretrained(STORED / name), STORED / name
    pickled = pickle.loads((folder / "mems.pkl").read_bytes())
    for mems in (pickled, torch.load(folder / "mems.pt"), xl.Memory.load(folder / "mems.safetensors")):
        logits_agree(model, name, "with_mems", mems=mems)


def ends_as_it_did(folder, file):
    prefix = f"{folder}/"
    close(load_file(file), {key.removeprefix(prefix): ARRAYS[key] for key in ARRAYS if key.startswith(prefix)})


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.parent, tmp_path / "stored") / STORED.name)


@pytest.mark.parametrize("folder, job", EXPECTED["jobs"].items())
def test_runs_resume(folder, job, in_a_copy):
    getattr(xl, job)(output_dir=folder, resume_from_checkpoint=True)
    ends_as_it_did(folder, f"{folder}/model.safetensors")


def test_a_run_of_the_plain_trainer_resumes(in_a_copy):
    model = xl.XLNetForSequenceClassification.from_pretrained("XLNetForSequenceClassification")
    arguments = TrainingArguments("trainer", **EXPECTED["trainer"]["arguments"])
    Trainer(model, arguments, train_dataset=EXPECTED["trainer"]["examples"]).train(resume_from_checkpoint=True)
    ends_as_it_did("trainer", "trainer/checkpoint-4/model.safetensors")
