"""The commands on a model that has no tokenizer."""

import pytest
import torch
from helpers import cli_error, run_cli, tiny

import transformers_xl as xl
from transformers_xl.cli import main

IDS = torch.tensor([[7, 14, 21]])


@pytest.fixture(scope="module", params=[xl.TransfoXLLMHeadModel, xl.XLNetLMHeadModel])
def saved(request, tmp_path_factory):
    model, folder = tiny(request.param), tmp_path_factory.mktemp("on-ids")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("prompt", ["7 14 21", "7,14,21", " [7, 14, 21]\r\n"])
def test_generate_takes_and_prints_ids(saved, prompt, capsys):
    model, folder = saved
    expected = model.generate(IDS, max_new_tokens=6, do_sample=False, eos_token_id=None)[0].tolist()
    options = "--temperature", "0", "--max-new-tokens", "6", "--stream"
    assert main(["generate", "--model", str(folder), "--prompt", prompt, *options]) == 0
    printed = capsys.readouterr()
    assert printed.out == " ".join(map(str, expected)) + "\n"
    assert printed.err.splitlines()[-1].split() == list(map(str, expected[3:]))


def test_score_takes_ids(saved, capsys):
    model, folder = saved
    scores = run_cli(capsys, "score", "--model", folder, "--text", "7, 14, 21", "7", "")["scores"]
    if isinstance(model, xl.XLNetLMHeadModel):
        order = {"perm_mask": torch.ones(1, 3, 3).triu(), "target_mapping": torch.eye(3)[None]}
        loss, counts = model(IDS, labels=IDS, **order).loss, [3, 1, 0]
    else:  # Nothing predicts the first id.
        loss, counts = model(IDS, labels=IDS).loss, [2, 0, 0]
    assert [row["tokens"] for row in scores] == counts
    for actual in (scores[0]["log_prob"], *(xl.score(model, None, rows)[0].log_prob for rows in (IDS, IDS.tolist()))):
        assert actual == pytest.approx(-loss.item() * counts[0], abs=1e-4)


@pytest.mark.parametrize(
    "text, message",
    [("7 61", "knows only 0 to 60"), ("7 -1", "the id -1"), ("the mill", "no tokenizer"), ("7 1.5", "holds '1.5'")],
)
def test_what_is_no_id_of_the_model_is_named(saved, text, message, capsys):
    assert message in cli_error(capsys, "generate", "--model", saved[1], "--prompt", text)
    assert message in cli_error(capsys, "score", "--model", saved[1], "--text", text)


def test_an_empty_prompt_and_the_commands_for_text_are_refused(saved, capsys):
    assert "prompt is empty" in cli_error(capsys, "generate", "--model", saved[1], "--prompt", " , ")
    for command in ("fill", "inspect"):
        assert "has no tokenizer" in cli_error(capsys, command, "--model", saved[1], "--text", "7 _ 21")
