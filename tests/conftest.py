import os

# evaluate ignores HF_HUB_OFFLINE, and datasets would report each load to the Hub.
os.environ.update(HF_EVALUATE_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TOKENIZERS_PARALLELISM="false")

import datasets
import pytest
import torch
from replicas import REPLICAS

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


@pytest.fixture(scope="session")
def replicas(tmp_path_factory):
    """A folder that holds each replica under its name on the Hub. Copy what you would change."""
    folder = tmp_path_factory.mktemp("replicas")
    for name, write in REPLICAS.items():
        write(folder / name)
    return folder
