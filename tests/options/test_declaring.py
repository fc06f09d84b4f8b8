"""A job's options are flat keywords for Python, for `help` and for type checkers."""

import inspect
import typing

import pytest
from helpers import ROOT, python

import transformers_xl as xl

JOBS = [xl.train, xl.pretrain, xl.finetune, xl.evaluate_file, xl.evaluate_task, xl.predict, xl.compare, xl.export_model]
JOBS += [xl.convert]
SCRIPT = """import transformers_xl as xl
xl.predict("model", ["a text"], batch_size=4, text_column="body")
xl.finetune(task="sst2", output_dir="out", seed=1, config_overrides="n_layer=1", resume_from_checkpoint=True)
xl.predict("model", batch_sise=4)
xl.evaluate_task("model", max_length="long")
xl.train(output_dir="out", tgt_len=1.5)
"""


@pytest.mark.parametrize("job", JOBS)
def test_the_signature_has_every_option_with_its_type(job):
    parameters, hints = inspect.signature(job).parameters, typing.get_type_hints(job)
    assert {"model", "source"} & hints.keys() and "return" in hints
    assert hints.keys() - {"return"} == parameters.keys()
    assert "options" not in parameters and "given" not in parameters


def test_positional_arguments_and_defaults():
    shown = [str(inspect.signature(job)).partition("*")[0] for job in (xl.predict, xl.evaluate_task, xl.export_model)]
    assert [[part.split()[-1] for part in own.strip("(").split(":")[:-1]] for own in shown] == [
        ["model", "file"],
        ["model", "task"],
        ["model", "output_dir"],
    ]
    assert inspect.signature(xl.predict).parameters["batch_size"].default == 16
    with pytest.raises(TypeError, match="batch_sise"):
        xl.predict("model", batch_sise=4)


@pytest.mark.slow
def test_a_type_checker_sees_the_keywords(saved):
    report = python("-m", "mypy", saved("script.py", SCRIPT), check=False, cwd=ROOT).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["4", "5", "6"], report
