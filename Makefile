# `make demo` and `make test` need only Python 3.11 or later and a C compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PEERS := .toolchains/bench
# The package takes torch 2.11 to 2.14; this environment pins one.
TORCH := torch==2.13.0
# Runs the rest of the line with an empty kernel cache, and removes that afterwards. Several checks
# can share one cache, TEST_CACHE, so that no kernel is built twice.
COLD = cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && IDXC_CACHE_DIR=$(or $(TEST_CACHE),$$cache)
FRONT_END_TESTS := tests/py/test_torch_private.py tests/py/test_dynamo_patches.py \
	$(patsubst %,tests/py/api/test_%.py,promises differential compile explain jacobian) \
	$(patsubst %,tests/py/frontend/test_%.py,in_place import_tracing fake_cuda) \
	tests/py/scatter/test_graphs.py \
	$(patsubst %,tests/py/frontend/dynamo/test_%.py,backend backend_training backend_inductor masks sparse)

.PHONY: demo test test-ci test-long lint bench torch-check install-check clean

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY) hiprtc
	$(BIN)/lit --succinct --verbose tests/lit
	$(COLD) $(BIN)/pytest -n 2 --dist worksteal -rs $(PYTEST_FLAGS)

# The tests that are too slow for `make test`, but for those of `make launch-check`.
test-ci: $(READY) hiprtc
	$(COLD) $(BIN)/pytest -n 2 --dist worksteal -rs -m ci $(PYTEST_FLAGS) \
		--ignore tests/py/runtime/gpu/test_stand_ins.py

test-long: $(READY) hiprtc
	$(COLD) $(BIN)/pytest -n 2 --dist worksteal -rsP -m long $(PYTEST_FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Whole steps, then kernels. BENCH_FLAGS chooses among the kernels, and leaves the steps out.
bench: $(VENV)/.bench $(PEERS)/.ready
	$(if $(BENCH_FLAGS),,PYTHONPATH=$(PEERS)/shared $(BIN)/python -m idxc.bench.models \
		--json build/bench/steps.json --plot build/bench/steps.svg)
	$(if $(BENCH_FLAGS),,PYTHONPATH=$(PEERS)/mace:$(PEERS)/shared $(BIN)/python -m idxc.bench.models \
		mace --json build/bench/mace.json)
	PYTHONPATH=$(PEERS)/shared $(BIN)/python -m idxc.bench $(BENCH_FLAGS)

# The front end's tests, on the oldest torch that the package takes and on the newest.
torch-check: $(READY)
	for torch in 2.11 2.14; do \
		home=.toolchains/torch-$$torch; \
		$(BIN)/python -m venv $$home && $$home/bin/pip install --quiet "torch==$$torch.*" || exit; \
		echo "import site; site.addsitedir('$$(echo $(CURDIR)/$(VENV)/lib/*/site-packages)')" \
			> $$(echo $$home/lib/*/site-packages)/rest.pth; \
		($(COLD) $$home/bin/python -m pytest -n 2 -rs $(FRONT_END_TESTS)) || exit; \
	done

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

# Without their own requirements, which conflict with torch's and with one another's.
$(PEERS)/.ready: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(PEERS)/shared fbgemm-gpu-cpu==1.8.0 \
		nequip==0.19.1 e3nn==0.6.0 schnetpack==2.1.1 antlr4-python3-runtime==4.9.3 dirsync fasteners \
		h5py hydra-core lmdb matscipy omegaconf opt_einsum opt_einsum_fx torch-ema
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(PEERS)/mace mace-torch==0.3.17 \
		e3nn==0.4.4 configargparse gitdb gitpython orjson pandas prettytable python-hostlist smmap wcwidth
	touch $@

include hip.mk
