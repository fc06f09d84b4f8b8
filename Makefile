PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PEER = .venv-transformers4
KERNELS = $(wildcard transformers_xl/native/csrc/*)
CONSTRAINTS ?= constraints.txt
INSTALL = -m pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo test test-slow test-kernels test-oldest quick lint resolve bench

demo: $(VENV)/base-installed
	$(BIN)/transformers-xl demo

test: $(VENV)/test-installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

# Several processes, compilers, sanitizers and longer training.
test-slow: $(VENV)/test-installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow $(ARGS)

# The oldest GCC, clang, and aarch64 under qemu.
test-kernels: $(VENV)/test-installed
	.ci/kernels $(BIN)

test-oldest:
	$(MAKE) test test-slow VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# The models, the tokenizers and the stored files, without the slowest tests.
quick: $(VENV)/test-installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not subprocess and not slow" tests/modeling tests/tokenization tests/stored \
		-k "not (test_long_documents or test_cuda_rules or test_building_on)" $(ARGS)

lint: $(VENV)/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

resolve: $(VENV)/test-installed
	.ci/resolve $(BIN)/uv

bench: $(VENV)/base-installed $(PEER)/installed
	$(BIN)/python $(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py $(ARGS)

# torch goes first, so that the resolver keeps this build.
$(VENV)/base-installed: pyproject.toml setup.py transformers_xl/native/builds.py $(KERNELS) $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) torch
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/test-installed: $(VENV)/base-installed
	$(BIN)/python $(INSTALL) --editable '.[test]'
	touch $@

# The last release in which transformers' Transformer-XL runs.
$(PEER)/installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python $(INSTALL) torch
	$(PEER)/bin/python -m pip install --quiet transformers==4.37.2
	touch $@
