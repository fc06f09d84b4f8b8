"""`--bf16` on the inference commands. PyTorch emulates the instructions where the processor lacks them."""

import pytest
import torch
from helpers import cli_error, run_cli, saved_with_tokenizer

import transformers_xl as xl
from transformers_xl.loading import precision

pytestmark = pytest.mark.usefixtures("in_a_folder_with_data")


@pytest.fixture(autouse=True)
def with_instructions(monkeypatch):
    monkeypatch.setattr(precision, "_has_bf16", lambda device: True)


def both(capsys, *line):
    return run_cli(capsys, *line), run_cli(capsys, *line, "--bf16")


@pytest.mark.parametrize("cls", [xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def test_a_language_model_is_close_to_float32_but_not_equal(cls, capsys):
    model = saved_with_tokenizer(cls, "model", n_layer=2)
    exact, narrow = both(capsys, "evaluate", "--model", model, "--file", "valid.txt")
    assert 0 < abs(exact["loss"] - narrow["loss"]) < 0.02
    exact, narrow = (run["scores"][0] for run in both(capsys, "score", "--model", model, "--text", "the miller sold"))
    assert 0 < abs(exact["log_prob"] - narrow["log_prob"]) < 0.03 * exact["tokens"]
    line = "generate", "--model", model, "--prompt", "the miller", "--max-new-tokens", 3, "--temperature", 0
    exact, narrow = both(capsys, *line)
    assert exact == narrow


def test_a_classifier_is_close_to_float32_but_not_equal(capsys):
    model = saved_with_tokenizer(xl.XLNetForSequenceClassification, "model", id2label={0: "coal", 1: "other"})
    exact, narrow = both(capsys, "evaluate", "--model", model, "--file", "valid.csv")
    assert 0 < abs(exact["loss"] - narrow["loss"]) < 0.02
    runs = both(capsys, "predict", "--model", model, "--file", "valid.csv")
    exact, narrow = (torch.tensor([row["score"] for row in run["predictions"]]) for run in runs)
    assert 0 < (exact - narrow).abs().max() < 0.02


def test_it_is_refused_where_it_cannot_help(capsys, monkeypatch):
    line = (
        "evaluate",
        "--model",
        saved_with_tokenizer(xl.TransfoXLLMHeadModel, "model"),
        "--file",
        "valid.txt",
        "--bf16",
    )
    assert "Choose one" in cli_error(capsys, *line, "--int8")
    assert "does not go with --bf16" in cli_error(capsys, *line, "--dynamic")
    monkeypatch.setattr(precision, "_has_bf16", lambda device: False)
    assert "no bfloat16 instructions" in cli_error(capsys, *line)
