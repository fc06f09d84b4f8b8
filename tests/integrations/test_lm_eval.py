"""EleutherAI's lm-eval, on a task in a local file."""

import json
import math
import runpy
from types import SimpleNamespace

import lm_eval
import pytest
from helpers import ROOT, saved_with_tokenizer, story, tiny
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

import transformers_xl as xl

TEXT = story(60)


def folder_of(kind, folder):
    if kind != "char":
        return saved_with_tokenizer(kind, folder)
    tokenizer = xl.TransfoXLTokenizer.from_text(TEXT.splitlines(), "char")
    tokenizer.save_pretrained(folder)
    tiny(xl.TransfoXLLMHeadModel, vocab_size=len(tokenizer), cutoffs=[5, 12]).save_pretrained(folder)
    return str(folder)


def total_loss(model, folder):
    (folder / "rows.jsonl").write_text(json.dumps({"text": TEXT}))
    task = {
        "task": "story",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
    }
    task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    tasks = {"story": ConfigurableTask(config=task)}
    results = lm_eval.evaluate(model, tasks, bootstrap_iters=0)["results"]["story"]
    return math.log(results["byte_perplexity,none"]) * len(TEXT)


@pytest.mark.parametrize("kind", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel, "char"])
def test_the_recipe_gives_our_figures_and_the_hf_model_runs(kind, tmp_path):
    folder = folder_of(kind, tmp_path / "model")
    model = runpy.run_path(str(ROOT / "examples/lm_eval_harness.py"))["WithMemory"](folder)
    (tmp_path / "text.txt").write_text(TEXT)
    report = xl.evaluate_file(folder, tmp_path / "text.txt")
    assert total_loss(model, tmp_path) == pytest.approx(report["loss"] * report["tokens"], rel=1e-5)

    ((log_prob, _),) = model.loglikelihood([SimpleNamespace(args=("the miller", " sold flour"))])
    before, whole = xl.score(model.model, model.tokenizer, ["the miller", "the miller sold flour"])
    assert log_prob == pytest.approx(whole.log_prob - before.log_prob, abs=1e-4)
    assert total_loss(HFLM(folder, device="cpu"), tmp_path) > 0
