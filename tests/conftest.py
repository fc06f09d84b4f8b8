import os

# evaluate ignores HF_HUB_OFFLINE, and datasets would report each load to the Hub.
os.environ.update(HF_EVALUATE_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TOKENIZERS_PARALLELISM="false")

import datasets
import pytest
import torch

import transformers_xl  # noqa: F401

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def private_datasets_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("datasets")
    os.environ["HF_DATASETS_CACHE"] = datasets.config.HF_DATASETS_CACHE = str(cache)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
