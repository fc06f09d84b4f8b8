import json
import os
import socket

# evaluate ignores HF_HUB_OFFLINE, and datasets would report each load to the Hub.
os.environ.update(HF_EVALUATE_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TOKENIZERS_PARALLELISM="false")

import datasets
import pytest
import torch
from helpers import ROOT
from huggingface_hub import HfApi
from loopback_hub import loopback_hub
from replicas import REPLICAS
from short_runs import write_data

import transformers_xl  # noqa: F401

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"python", "subprocess"} & set(item.function.__code__.co_names):
            item.add_marker("subprocess")


@pytest.fixture(autouse=True, scope="session")
def private_datasets_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("datasets")
    os.environ["HF_DATASETS_CACHE"] = datasets.config.HF_DATASETS_CACHE = str(cache)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a machine where the C++ kernels are not built."""
    monkeypatch.setattr("transformers_xl.native.library.load", lambda: None)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A Hub on loopback, which this process's clients use. Asking for any other host fails the test."""
    look_up, other_hosts = socket.getaddrinfo, []

    def only_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            other_hosts.append(host)
            raise socket.gaierror(f"{host} is not the loopback Hub.")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with loopback_hub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.endpoint)
        files = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(), raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.endpoint)  # For `file_exists` and the like.
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield server
    assert not other_hosts  # PEFT and transformers would only warn of the failed request.


@pytest.fixture
def in_a_folder_with_data(tmp_path, monkeypatch):
    """The current folder has the data of `short_runs`."""
    monkeypatch.chdir(tmp_path)
    for folder in ("tests", "tests/modeling"):  # For the scripts that the tests launch.
        monkeypatch.setenv("PYTHONPATH", str(ROOT / folder), prepend=os.pathsep)
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # Trainer's call takes longer than one of these runs.
    write_data(tmp_path)


@pytest.fixture(scope="session")
def replicas(tmp_path_factory):
    """A folder that holds each replica under its name on the Hub. Copy what you would change."""
    folder = tmp_path_factory.mktemp("replicas")
    for name, write in REPLICAS.items():
        write(folder / name)
    return folder


@pytest.fixture
def saved(tmp_path):
    """Saves a text, or a list of objects as JSON Lines."""

    def save(name, content):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return save
