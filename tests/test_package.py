"""The wheel, the import rules, and the command line as a whole."""

import ast
import importlib.metadata
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
from helpers import ROOT, close, python, run_cli, saved_with_tokenizer
from transformers import AutoTokenizer

import transformers_xl as xl

PARTS = ("modeling", "tokenization", "conversion")
LAYERS = (
    *("modeling", "tokenization", "files", "options", "native", "quantization", "tables", "hub", "loading"),
    *("inference", "training", "language", "tasks", "conversion", "serving", "integrations", "cli"),
    *("__init__.py", "__main__.py"),
)
"""Lowest first."""
TRANSFORMERS_STACK = {
    "torch",
    "transformers",
    "huggingface_hub",
    "tokenizers",
    "sentencepiece",
    "google",
    "triton",
    "safetensors",
    "numpy",
}
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCES = {
    file: ("transformers_xl", *file.relative_to(ROOT if folder in PARTS else ROOT / folder).parts)
    for folder in ("transformers_xl", *PARTS)
    for file in (ROOT / folder).rglob("*.py")
}
"""Each source file, and the parts of its path once installed."""


def imports(file):
    """The full name of all that a file imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            package = SOURCES[file][: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, name.name))) for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_every_sub_package_is_listed():
    unlisted = {".".join(path[:-1]) for path in SOURCES.values()} - set(PYPROJECT["tool"]["setuptools"]["packages"])
    assert not unlisted, f"Add {sorted(unlisted)} to `packages` in pyproject.toml, or the wheel will lack them."


def test_the_sdist_holds_the_tests_and_its_wheel_every_source_file_under_one_name(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("transformers_xl", *PARTS, "tests", "docs", "examples", "benchmarks"):
        shutil.copytree(
            ROOT / folder, checkout / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for file in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(file, checkout)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, checkout, CC="false", CXX="false")  # No compiler.
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    expected = {"/".join(path) for path in SOURCES.values()} | {"transformers_xl/py.typed"}
    expected |= {str(file.relative_to(ROOT)) for file in ROOT.glob("transformers_xl/native/csrc/*")}
    assert "-py3-none-" in wheel.name
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    with tarfile.open(sdist) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    folders = "tests", "docs", "examples", "benchmarks", "transformers_xl/native/csrc"
    needed = [file for folder in folders for file in (checkout / folder).rglob("*")]
    assert {"Makefile", "constraints.txt", *(str(file.relative_to(checkout)) for file in needed)} <= shipped


def test_every_package_that_is_imported_is_declared():
    def names(requirements):
        return {re.match(r"[\w-]+", text)[0].lower().replace("_", "-") for text in requirements}

    extras = PYPROJECT["project"]["optional-dependencies"]
    for_users = names(
        chain(PYPROJECT["project"]["dependencies"], *(extras[name] for name in extras.keys() - {"test", "bench"}))
    )
    scripts = [file for folder in ("tests", "examples", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    own = {"transformers_xl", *(file.stem for file in scripts), *sys.stdlib_module_names}
    providers, undeclared = importlib.metadata.packages_distributions(), set()
    for file in (*SOURCES, *scripts):
        declared = for_users if file in SOURCES else for_users | names(extras["test"] + extras["bench"])
        for module in {name.split(".")[0] for name in imports(file)} - own:
            if not names(providers.get(module, [module])) & declared:
                undeclared.add(f"{module} in {file.relative_to(ROOT)}")
    assert not undeclared, "Declare these in pyproject.toml."


def test_each_folder_imports_only_from_those_below_it():
    """Imports inside functions, and those for type checkers, count too."""
    assert {path[1] for path in SOURCES.values()} == set(LAYERS), "Give each folder its place in LAYERS."
    upward = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, (_, layer, *_) in SOURCES.items()
        for name in imports(file)
        if name.split(".")[0] == "transformers_xl"
        and [*name.split("."), "__init__.py"][1] not in LAYERS[: LAYERS.index(layer) + 1]
    ]
    assert not upward


def test_remote_code_needs_only_what_transformers_brings():
    shared = tuple(f"transformers_xl.modeling.{name}." for name in ("remote_code", "privacy", "plain_guard"))
    wrong = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, (_, layer, *_) in SOURCES.items()
        for name in (imports(file) if layer in PARTS[:2] else ())
        if not name.startswith((f"transformers_xl.{layer}.", *shared))
        and name.split(".")[0] not in TRANSFORMERS_STACK | sys.stdlib_module_names
    ]
    assert not wrong


def test_no_folder_is_crowded():
    assert max(Counter(file.parent for file in SOURCES).values()) <= 16


def test_the_tests_mirror_the_source_and_none_imports_another():
    tests, others = list((ROOT / "tests").rglob("test_*.py")), ("stored", "examples", "benchmarks")
    assert {file.relative_to(ROOT).parts[1] for file in tests if file.parent.name != "tests"} <= {*LAYERS, *others}
    helpers = [file for file in (ROOT / "tests").glob("*/*.py") if file not in tests]
    assert not [f"{file} imports {name}" for file in tests + helpers for name in imports(file) if name[:5] == "test_"]


def test_the_base_install_needs_no_extra():
    extras = ["peft", "sentence_transformers", "onnx", "onnxscript", "matplotlib", "triton", "sklearn", "scipy"]
    python(
        "-c",
        f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
        "from transformers_xl import *; import transformers_xl.cli.demo",
    )


def test_every_public_name_exists():
    assert all(getattr(xl, name).__name__ == name.removesuffix("Fast") for name in xl.__all__)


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
