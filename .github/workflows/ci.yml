name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-oldest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # For GCC 9 and an aarch64 Python.
      - run: ${{ matrix.command }}

  # One wheel for each processor. It is built by the oldest Python, and tried on the newest.
  wheels:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: pipx run cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_*
      - run: python -m pip install --constraint constraints.txt dist/*.whl
      - run: "transformers-xl --version | grep 'CPU kernels: in use'"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  # This job has never run, so nothing is known yet about the kernels on a Mac.
  macos-kernels:
    runs-on: macos-latest
    timeout-minutes: 30
    env:
      ACCELERATE_USE_CPU: "true"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt --editable '.[test]'
      - run: "transformers-xl --version | grep 'CPU kernels: in use'"
      - run: python -m pytest -q -m "not slow" tests/native

  # Saving, file reading and the command line are what differs between operating systems and Pythons.
  platforms:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
        python: ["3.11"]
        include:
          - os: ubuntu-latest
            python: "3.14" # Its default way of starting a data loader's workers is another.
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1" # For the tests' own files. Another test checks that the package does not need it.
      ACCELERATE_USE_CPU: "true" # Hosted Macs report MPS, but cannot run anything on it.
    steps:
      # The package folder has links, and the stored test files must keep their line ends.
      - run: git config --global core.symlinks true && git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --constraint constraints.txt --editable '.[test]'
      - run: >-
          python -m pytest -q -n 2 --ignore tests/training/test_distributed.py
          tests/cli tests/tables tests/training tests/stored tests/language/test_corpus.py tests/tasks/kinds tests/tasks/test_predictions.py

  deepspeed:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt --editable '.[test]'
      - run: python -m pip install --constraint constraints.txt deepspeed==0.20.4
      - run: python -m pytest -q tests/training/test_distributed.py -k deepspeed
