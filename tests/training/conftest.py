import pytest


@pytest.fixture(autouse=True)
def every_run_has_data(in_a_folder_with_data):
    pass
