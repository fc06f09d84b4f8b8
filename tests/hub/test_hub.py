"""Pushing with the real client to a Hub on loopback, and loading where this package is not installed."""

import json
import re
import sysconfig
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from every_head import HEADS
from helpers import REFERENCE, close, python, saved_with_tokenizer, stock_xlnet, story
from huggingface_hub import ModelCard
from loopback_hub import loopback_hub
from short_runs import run
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import transformers_xl as xl
from transformers_xl.hub.cards import model_card

PUSH = """
import contextlib, io, json, sys
import transformers as hf, transformers_xl as xl
from transformers_xl.cli import main

def run(*words):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return main([*words]), errors.getvalue().strip().splitlines()[-1:]

common = ["--train-file", "text.txt", "--max-steps", "2", "--per-device-train-batch-size", "2", "--push-to-hub"]
results = [
    run("train", "--preset", "transfo-xl-tiny", "--validation-file", "valid.txt", "--output-dir", "transfo-xl",
        *common),
    run("pretrain", "--preset", "xlnet-tiny", "--output-dir", "xlnet", "--hub-model-id", "user/refused", *common),
    run("push", "xlnet", "user/interrupted"),
    run("push", "xlnet", "user/xlnet"),
    run("finetune", "--model", "user/xlnet", "--task", "classification", "--output-dir", "classifier", *common[2:],
        "--train-file", "rows.csv", "--validation-file", "valid.csv"),
    run("convert", sys.argv[1], "converted", "--push-to-hub"),
    run("train", "--preset", "transfo-xl-tiny", "--output-dir", "secret", "--hub-model-id", "user/open",
        "--hub-private-repo", "true", *common),
]
model, tokenizer = hf.AutoModelForCausalLM.from_pretrained("transfo-xl"), hf.AutoTokenizer.from_pretrained("transfo-xl")
model.push_to_hub("user/methods"), tokenizer.push_to_hub("user/methods")
hf.Trainer(model, hf.TrainingArguments("trainer", use_cpu=True), processing_class=tokenizer).push_to_hub()
print(json.dumps(results))
"""

LOAD = """
import importlib.util, re, torch, transformers as hf
from huggingface_hub import ModelCard
assert importlib.util.find_spec("transformers_xl") is None
remote, results = {"trust_remote_code": True}, {}

def logits(name):
    model = hf.AutoModelForCausalLM.from_pretrained(name, **remote)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, **remote)
    return model(**tokenizer("the miller sold flour, again", return_tensors="pt")).logits.detach()

for name in ("transfo-xl", "xlnet", "converted", "methods", "trainer"):
    results[name] = logits(f"user/{name}")
for name in ("transfo-xl", "xlnet", "converted", "methods", "classifier"):
    exec(re.search("```python(.*?)```", ModelCard.load(f"user/{name}").text, re.S)[1])

source = "user/transfo-xl"
for folder in ("second", "third"):  # Fine-tune and save again, twice over.
    model = hf.AutoModelForCausalLM.from_pretrained(source, **remote)
    ids = torch.arange(8)[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(folder), hf.AutoTokenizer.from_pretrained(source, **remote).save_pretrained(folder)
    source = folder
results["third"] = logits("third")
for auto in (hf.AutoModel, hf.AutoModelForSequenceClassification):
    assert auto.from_pretrained("third", **remote)(ids)[0].isfinite().all()
torch.save(results, "logits.pt")
"""


@pytest.mark.slow
def test_push_then_load_without_the_package(tmp_path):
    (tmp_path / "text.txt").write_text(story(200))
    (tmp_path / "valid.txt").write_text(story(200, seed=1))
    for name, text in (("rows.csv", "coal"), ("valid.csv", "a book")):
        (tmp_path / name).write_text(f"text,label\n{text},<b>dark</b>\nflour,light|```\n")
    with loopback_hub() as hub:
        hub.repositories["user/open"] = {}
        client = {
            "HF_ENDPOINT": hub.endpoint,
            "HF_TOKEN": "dummy",
            "HF_HOME": tmp_path / "home",
            "HF_HUB_DISABLE_XET": 1,
            "NO_PROXY": "127.0.0.1",
        }
        results = json.loads(
            python("-c", PUSH, REFERENCE / "txl-tf-wt103", cwd=tmp_path, **client).stdout.splitlines()[-1]
        )
        assert [status for status, _ in results] == [0, 1, 1, 0, 0, 0, 1], results
        assert "is public" in results[-1][1][0] and not list(tmp_path.glob("secret/*.safetensors"))
        assert "cannot write here" in results[1][1][0] and not hub.repositories["user/interrupted"]
        assert results[2][1][0].endswith("transformers-xl push xlnet user/interrupted")
        # Without `site`, Python sees the installed libraries but not the hook by which this package is found.
        python("-S", "-c", LOAD, cwd=tmp_path, PYTHONPATH=sysconfig.get_path("purelib"), **client)

    for name, logits in torch.load(tmp_path / "logits.pt").items():
        folder = tmp_path / {"methods": "transfo-xl"}.get(name, name)
        model, inputs = (
            AutoModelForCausalLM.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder)("the miller sold flour, again", return_tensors="pt"),
        )
        assert type(model).__module__.startswith("transformers_xl")
        if name == "xlnet":  # In plain transformers, a language model's tokenizer returns no segment ids.
            del inputs["token_type_ids"]
        close(logits, model(**inputs).logits.detach())
    files = hub.repositories["user/classifier"]
    card = ModelCard(files["README.md"].decode()).data
    assert (card.library_name, card.pipeline_tag, card.base_model) == (
        "transformers",
        "text-classification",
        "user/xlnet",
    )
    assert {result.metric_type: result.metric_value for result in card.eval_results}["accuracy"] == json.loads(
        files["results.json"]
    )["accuracy"]
    assert not [name for name in files if name.endswith((".bin", ".pt", ".pkl"))]


@pytest.mark.parametrize("cls", [*HEADS, xl.XLNetModel, xl.TransfoXLModel])
def test_every_card_s_snippet_runs(cls, tmp_path, capsys):
    folder = saved_with_tokenizer(cls, tmp_path / "it's ```mine")
    card = model_card(
        AutoConfig.from_pretrained(folder), folder, "From <script>.", dataset_name="[a](b)|", results={"f1": 1.0}
    )
    names = {}
    exec(re.search("```python(.*?)```", card.text, re.S)[1], names)
    assert type(names["model"]) is cls and capsys.readouterr().out
    assert "<script>" not in card.text and "[a](b)" not in card.text


def run_snippet(folder, capsys):
    capsys.readouterr()
    names = {}
    exec(re.search("```python(.*?)```", (folder / "README.md").read_text(), re.S)[1], names)
    return names, capsys.readouterr().out


@pytest.mark.parametrize("preset", ["xlnet-tiny", "transfo-xl-tiny"])
@pytest.mark.parametrize("long_documents", [False, True])
def test_a_classifier_s_snippet_gives_predict_s_answer(preset, long_documents, tmp_path, capsys, in_a_folder_with_data):
    run("finetune", preset=preset, max_length=8, long_documents=long_documents, max_steps=2)
    (tmp_path / "new.txt").write_text("The mill stands on the river.")
    needs_import = "import transformers_xl" in (tmp_path / "out/README.md").read_text()
    with nullcontext() if needs_import else stock_xlnet():
        names, _ = run_snippet(tmp_path / "out", capsys)
    assert needs_import == (long_documents and preset == "xlnet-tiny")
    expected = xl.predict("out", "new.txt", all_scores=True)["predictions"][0]["scores"]
    assert names["model"](**names["inputs"]).logits[0].softmax(-1).tolist() == pytest.approx(list(expected.values()))


def test_the_snippet_of_a_model_without_a_tokenizer_runs(tmp_path, capsys, in_a_folder_with_data):
    np.save("ids.npy", np.arange(300) % 5)
    run("train", train_file="ids.npy")
    assert "tensor([[0," in run_snippet(tmp_path / "out", capsys)[1]
