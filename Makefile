# `make demo` and `make test` need only Python 3.11 or later and a C compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# The package takes torch 2.11 to 2.14; this environment pins one.
TORCH := torch==2.13.0
# Runs the rest of the line with an empty kernel cache, and removes that afterwards.
COLD = cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && IDXC_CACHE_DIR=$$cache

.PHONY: demo test test-long lint bench install-check clean

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY) hiprtc
	$(BIN)/lit --succinct --verbose tests/lit
	$(COLD) $(BIN)/pytest -n 2 -rs $(PYTEST_FLAGS)

test-long: $(READY) hiprtc
	$(COLD) $(BIN)/pytest -n 2 --dist worksteal -rsP -m long $(PYTEST_FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m idxc.bench $(BENCH_FLAGS)

install-check: $(READY)
	$(BIN)/python scripts/install_check.py $(TORCH)

clean:
	rm -rf build dist tests/lit/Output .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[test]'
	touch $@

$(VENV)/.bench: $(READY)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[bench]'
	touch $@

include hip.mk
