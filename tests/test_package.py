"""The wheel, the import rules, and the command line as a whole."""

import ast
import shutil
import sys
import zipfile

import pytest
from helpers import ROOT, cli_error, close, python, run_cli, saved_with_tokenizer, story
from transformers import AutoTokenizer

import transformers_xl as xl
from transformers_xl.cli import demo
from transformers_xl.cli.commands import COMMANDS, main

PARTS = ("modeling", "tokenization", "conversion")
TRANSFORMERS_STACK = {"torch", "transformers", "huggingface_hub", "tokenizers", "sentencepiece", "google", "triton"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.level, (node.module or "").split(".")[0]
        elif isinstance(node, ast.Import):
            yield from ((0, name.name.split(".")[0]) for name in node.names)


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    ignored = shutil.ignore_patterns(".*", "tests", "docs", "demo-output", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "checkout")
    (wheel,) = tmp_path.glob("*.whl")
    expected = {f"transformers_xl/{file.relative_to(ROOT)}" for part in PARTS for file in (ROOT / part).rglob("*.py")}
    expected |= {str(file.relative_to(ROOT)) for file in (ROOT / "transformers_xl").rglob("*.py")} | {
        "transformers_xl/py.typed"
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_imports_point_one_way():
    for part in PARTS:
        for file in (ROOT / part).glob("*.py"):
            for level, module in imports(file):
                if part in ("modeling", "tokenization"):
                    assert (level == 1 and module) or (
                        level == 0 and module in TRANSFORMERS_STACK | sys.stdlib_module_names
                    ), file
                else:
                    assert module != "transformers_xl" and (level < 2 or module in ("modeling", "tokenization")), file
    modeling, tokenization = ({file.name for file in (ROOT / part).glob("*.py")} for part in PARTS[:2])
    assert modeling & tokenization == {"__init__.py"}


def test_the_base_install_needs_no_extra():
    extras = ["peft", "sentence_transformers", "onnx", "onnxscript", "matplotlib", "triton", "sklearn", "scipy"]
    python(
        "-c",
        f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
        "from transformers_xl import *; import transformers_xl.cli.demo",
    )


def test_every_public_name_exists():
    assert all(getattr(xl, name).__name__ == name for name in xl.__all__)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, message",
    [
        ("trian", "no command 'trian'"),
        ("train --output-dir x --lerning-rate 1", "--lerning-rate"),
        ("train --output-dir x --preset huge", "no preset 'huge'"),
        ("train --output-dir x --preset xlnet-tiny", "`pretrain` for XLNet"),
        ("train --output-dir x --preset ptb", "--train-file"),
        ("train --output-dir x --preset ptb --train-file text --config-overrides depth=3", "no field 'depth'"),
        ("train --output-dir x --preset ptb --train-file text --config-overrides n_layer=two", "n_layer"),
        ("finetune --output-dir x --preset xlnet-tiny --task sst3", "no task 'sst3'"),
        ("finetune --output-dir x --preset xlnet-tiny --task sst2 --data-dir .", "train.tsv"),
        ("evaluate --model ./missing --file text", "no model"),
        ("evaluate --model mistyped --file text", "no folder mistyped"),
        ("pretrain --output-dir x --preset xlnet-tiny --train-file text --tokenizer mistyped", "no folder mistyped"),
        ("evaluate --model . --file text", "no config.json"),
        ("evaluate --model . --task sst2 --dynamic", "--dynamic does not go with --task"),
        ("convert missing x", "no file, folder or checkpoint"),
    ],
)
def test_a_mistake_ends_in_one_line(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "text").write_text(story(20))
    assert message in cli_error(capsys, *words.split())


def test_the_demo(monkeypatch, capsys):
    monkeypatch.setattr(demo, "LANGUAGE_MODEL_STEPS", 100)
    report = run_cli(capsys, "demo")
    assert report["loss_with_memory"] < report["loss_without_memory"] and report["sample"].startswith(demo.PROMPT)
    assert report["accuracy"] > report["majority_baseline"] + 0.2


@pytest.mark.parametrize("cls, pictures", [(xl.XLNetLMHeadModel, 3), (xl.TransfoXLLMHeadModel, 2)])
def test_inspect_draws_terms_that_explain_the_weights(cls, pictures, tmp_path, capsys):
    from transformers_xl.inference.inspection import record_attention

    folder = saved_with_tokenizer(cls, tmp_path / "model")
    report = run_cli(
        capsys, "inspect", "--model", folder, "--text", "the miller sold $\\x$ flour", "--output-dir", tmp_path
    )
    assert len(report["files"]) == len(list(tmp_path.glob("*.png"))) == pictures
    inputs = AutoTokenizer.from_pretrained(folder)("the miller sold flour", return_tensors="pt")
    for recording in record_attention(cls.from_pretrained(folder).transformer, inputs, 2):
        assert len(recording.terms) == pictures
        close(sum(recording.terms.values()).nan_to_num(-1e30).softmax(dim=-1), recording.weights)
