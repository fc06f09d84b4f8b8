"""The command line as a whole: help, spelling, mistakes and the demo."""

import json
import os
import shlex
import sys

import pytest
import torch
from helpers import cli_error, run_cli, saved_with_tokenizer, story

import transformers_xl as xl
from transformers_xl.cli import commands, demo
from transformers_xl.cli.commands import COMMANDS, main
from transformers_xl.cli.printing import as_tables
from transformers_xl.inference import jobs


def printed(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_a_screen_and_describes_every_option(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    lines = printed(capsys, command, "--help").splitlines()
    assert len(lines) <= 50 and lines[2] == "examples:"
    options = lines[lines.index("options:") + 1 : lines.index("", lines.index("options:"))]
    assert [line for line in options if len(line) > 100 or not line[30:].partition("(default")[0].strip()] == []
    everything = printed(capsys, command, "--help-all")
    assert "--json" in everything and ("--adam-beta1" in everything) == (command in ("train", "pretrain", "finetune"))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_parse(command):
    assert all(commands._parse(command, shlex.split(example)) for example in COMMANDS[command].examples)


def test_a_reader_that_stops_early_is_no_error(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed_pipe:
        monkeypatch.setattr(sys, "stdout", closed_pipe)
        assert main(["--help"]) == 0


def test_an_option_given_twice(capsys):
    line = "--output-dir x --train-file a b --train_file c --config-overrides a=1 --config-overrides b=2"
    _, options = commands._parse("train", [*line.split(), "--max-steps=1", "--max-steps=2"])
    assert options == {
        "output_dir": "x",
        "train_file": ["a", "b", "c"],
        "config_overrides": {"a": 1, "b": 2},
        "max_steps": 2,
    }
    assert "--max-steps is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, message",
    [
        ("trian", "no command 'trian'"),
        ("train --preset ptb", "required: --output-dir"),
        ("finetune --output-dir x --resume-from-checkpoint", "--task is required"),
        ("train --output-dir x --lerning-rate 1", "--lerning-rate"),
        ("train --output-dir x --preset huge", "no preset 'huge'"),
        ("train --output-dir x --preset xlnet-tiny", "`pretrain` for XLNet"),
        ("train --output-dir x --preset ptb", "--train-file"),
        ("train --output-dir x --preset ptb --train-file text --config-overrides depth=3", "no field 'depth'"),
        ("train --output-dir x --preset ptb --train-file text --config-overrides n_layer=two", "n_layer"),
        ("train --output-dir text --preset ptb --train-file text", "is a file"),
        ("train --output-dir x --resume-from-checkpoint elsewhere", "no checkpoint at elsewhere"),
        ("finetune --output-dir x --preset xlnet-tiny --task sst3", "no task 'sst3'"),
        ("finetune --output-dir x --preset xlnet-tiny --task sst2 --data-dir .", "train.tsv"),
        ("evaluate --model ./missing --file text", "no model"),
        ("evaluate --model mistyped --file text", "no folder mistyped"),
        ("pretrain --output-dir x --preset xlnet-tiny --train-file text --tokenizer mistyped", "no folder mistyped"),
        ("evaluate --model . --file text", "no config.json"),
        ("evaluate --model . --task sst2 --dynamic", "--dynamic does not go with --task"),
        ("evaluate --model . --task sst2 --file a --file b", "one --file"),
        ("score --model . --file a --file b", "--file takes one value"),
        ("convert missing x", "no file, folder or checkpoint"),
    ],
)
def test_a_mistake_ends_in_one_line_and_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "text").write_text(story(20))
    assert message in cli_error(capsys, *words.split())
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_tables():
    per_class = [{"label": "ham", "f1": 0.5}, {"label": "spam", "f1": None}]
    assert as_tables({"loss": 1 / 3, "per_class": per_class, "confusion_matrix": [[3, 1], [0, 2]]}).splitlines() == [
        "loss  0.333333",
        "",
        "label  f1",
        "ham    0.5",
        "spam",
        "",
        "true \\ predicted  ham  spam",
        "ham               3    1",
        "spam              0    2",
    ]


def test_one_switch_shows_the_traceback(capsys):
    assert main(["score", "--model", ".", "--traceback"]) == 1
    assert "in score_texts" in capsys.readouterr().err


@pytest.mark.parametrize("unit", ["word", "byte", "xlnet"])
def test_streaming_decodes_a_bounded_window_and_shows_the_same_text(unit, monkeypatch, capsys):
    text = story(30).replace("\n", " ").replace("coal", "café €")
    build = xl.XLNetTokenizer.from_text if unit == "xlnet" else xl.TransfoXLTokenizer.from_text
    tokenizer = build(text.split(" . "), 70 if unit == "xlnet" else unit)
    ids, lengths, decode = tokenizer(text, add_special_tokens=False)["input_ids"], [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda part, **_: lengths.append(len(part)) or decode(part))
    streamer = jobs._Streamer(tokenizer)
    capsys.readouterr()
    for value in ([ids[:1]], *([token] for token in ids[1:])):
        streamer.put(torch.tensor(value))
    streamer.end()
    assert decode(ids[:1]) + capsys.readouterr().err == decode(ids) + "\n"
    assert max(lengths) <= 2 * jobs.STREAM_CONTEXT < len(ids) / 4


def test_int8_changes_the_scores_a_little(tmp_path, capsys):
    model = ["--model", saved_with_tokenizer(xl.XLNetLMHeadModel, tmp_path)]
    exact, rough = (
        run_cli(capsys, "score", *model, "--text", "the miller sold flour", *switch)["scores"][0]["log_prob"]
        for switch in ([], ["--int8"])
    )
    assert rough != exact and rough == pytest.approx(exact, rel=0.02)
    assert run_cli(capsys, "generate", *model, "--prompt", "the", "--max-new-tokens", 3, "--int8")["tokens"] == 3
    assert len(run_cli(capsys, "fill", *model, "--text", "the _ sold", "--top-k", 2, "--int8")["fillings"]) == 2


@pytest.mark.slow
def test_the_demo_prints_only_its_own_lines(monkeypatch, capsys, caplog):
    monkeypatch.setattr(demo, "LANGUAGE_MODEL_STEPS", 100)
    assert main(["demo", "--json"]) == 0
    captured = capsys.readouterr()
    report = json.loads(captured.out)
    assert report["loss_with_memory"] < report["loss_without_memory"] and report["sample"].startswith(demo.PROMPT)
    assert report["accuracy"] > report["majority_baseline"] + 0.2
    assert {line.split()[0] for line in captured.err.splitlines()} == {"1.", "2.", "3.", "step"} and not caplog.text
