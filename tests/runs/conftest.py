import os

import pytest
from helpers import ROOT
from short_runs import write_data


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("tests", "tests/modeling"):  # For the scripts that the tests launch.
        monkeypatch.setenv("PYTHONPATH", str(ROOT / folder), prepend=os.pathsep)
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # Trainer's call takes longer than one of these runs.
    write_data(tmp_path)
