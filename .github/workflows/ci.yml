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
      - run: ${{ matrix.command }}

  # Saving, file reading and the command line are what differs between operating systems.
  platforms:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1" # For the tests' own files. Another test checks that the package does not need it.
    steps:
      # The package folder has links, and the stored test files must keep their line ends.
      - run: git config --global core.symlinks true && git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt --editable '.[test]'
      - run: >-
          python -m pytest -q -n 2 --ignore tests/runs/test_distributed.py
          tests/cli tests/reading tests/runs tests/stored tests/language/test_corpus.py tests/tasks/test_user_layouts.py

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
      - run: python -m pytest -q tests/runs/test_distributed.py -k deepspeed
