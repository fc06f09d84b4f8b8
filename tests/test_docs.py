"""The links in the README and the docs resolve, and their code and that in examples/ runs.

The code runs in a folder where the Hub names that it uses are small replicas. Every `python` block is executed, and
every `transformers-xl` line of a `bash` block, for two steps. Full-size jobs are in `console` blocks, whose flags are
parsed.
"""

import json
import re
import runpy
import shlex
import shutil

import pytest
from helpers import REFERENCE, ROOT, python, shared, story
from task_files import data_of

import transformers_xl as xl
from transformers_xl.cli import commands
from transformers_xl.tasks.catalogue import TASKS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)
SHORT = ["--max-steps", "2", "--per-device-train-batch-size", "2"]


@pytest.fixture
def workplace(replicas, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(replicas, tmp_path, dirs_exist_ok=True)
    for seed, name in enumerate(("train.txt", "valid.txt")):
        (tmp_path / name).write_text(story(200, seed))
    for seed, name in enumerate(("train.csv", "valid.csv", "new.csv")):
        (tmp_path / name).write_text(
            "review,stars\n" + "".join(f"{line},{len(line) % 3}\n" for line in story(8, seed).splitlines())
        )
    shutil.copytree(REFERENCE / "txl-tf-wt103", tmp_path / "tf_wt103")
    shutil.copytree(REFERENCE / "xlnet-tf-classifier", tmp_path / "exp/mnli")
    shutil.make_archive("cased_L-12_H-768_A-12", "zip", REFERENCE, "xlnet-tf-pretrain")
    shutil.copyfile(REFERENCE / "spiece.model", "spiece.model")
    return tmp_path


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\(([^):]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """Its headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    broken = [
        f"{page.name} links to {file.name}#{anchor}"
        for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md")
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= 16_000


def as_case(page):
    is_slow = "transformers-xl export" in page.read_text(encoding="utf-8")
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("page", list(map(as_case, PAGES)))
def test_pages(page, workplace):
    names = {}
    for language, code in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        for line in code.replace("\\\n", " ").splitlines():
            if line.removeprefix("$ ").startswith("transformers-xl "):
                words = shlex.split(line.removeprefix("$ "), comments=True)[1:]
                if language == "console":
                    assert commands._parse(words[0], words[1:])
                else:
                    assert commands.main(words + SHORT * (words[0] in ("train", "pretrain", "finetune"))) == 0, line


def example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", [name, "--output-dir", "out", "--use-cpu", *SHORT, *arguments])
    runpy.run_path(str(ROOT / "examples" / name))
    return capsys.readouterr().out.splitlines()[-1]


def write_splits(folder, rows):
    folder.mkdir(parents=True)
    for split in ("train", "validation"):
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_the_glue_example(workplace, monkeypatch, capsys):
    rows = data_of("mrpc", shared("glue/MRPC")).read("validation", 12)[""].examples
    write_splits(
        workplace / "nyu-mll/glue/mrpc",
        [{"sentence1": r.text, "sentence2": r.text_pair, "label": int(r.gold)} for r in rows],
    )
    (workplace / "nyu-mll/glue/README.md").write_text("---\nconfigs:\n- config_name: mrpc\n  data_dir: mrpc\n---\n")
    assert "eval_f1" in example("glue.py", monkeypatch, capsys)


def test_the_squad_example(workplace, monkeypatch, capsys):
    rows = TASKS["squad"].with_targets(data_of("squad", shared("squad")).read("validation", 6)[""].examples, [])
    write_splits(workplace / "rajpurkar/squad", [row.inputs | {"answers": row.target} for row in rows])
    assert "'f1'" in example("squad.py", monkeypatch, capsys)


@pytest.mark.slow
def test_the_memory_examples(workplace, monkeypatch, capsys):
    assert "eval_perplexity" in example(
        "memory_trainer.py", monkeypatch, capsys, "--train-file", "train.txt", "--validation-file", "valid.txt"
    )
    python(
        ROOT / "examples/accelerate_loop.py",
        "--model",
        "out",
        "--train-file",
        "train.txt",
        "--output-dir",
        "tuned",
        processes=2,
    )
    assert xl.evaluate_file("tuned", "valid.txt")["loss"] < xl.evaluate_file("out", "valid.txt")["loss"]
