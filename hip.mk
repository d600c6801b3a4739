# The GPU compilers that the tests drive with no GPU, and the one command for a GPU.

TOOLCHAINS := .toolchains/rtc
RTC_PACKAGES := hip-runtime-amd=6.3.3 cuda-nvrtc=13.0
# A GPU machine brings its own torch, so `gpu-check` installs nothing.
XDSL = $(shell grep -o 'xdsl>=[^"]*' pyproject.toml)
GPU_PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)

.PHONY: hiprtc launch-check gpu-wheels gpu-bundle gpu-check gpu-check-rehearsal

hiprtc:
	@if [ -f $(TOOLCHAINS)/.installed ]; then :; \
	elif command -v micromamba >/dev/null && \
		micromamba create -q -y -p $(abspath $(TOOLCHAINS)) --override-channels -c conda-forge \
			$(RTC_PACKAGES) >/dev/null; then \
		touch $(TOOLCHAINS)/.installed; \
	elif [ "$$CI" = true ]; then \
		echo "error: CI skips no check, but micromamba is missing or could not install $(RTC_PACKAGES)" >&2; \
		exit 1; \
	else \
		echo "SKIPPED: building the HIP kernels with hiprtc and NVRTC."; \
		echo "         It needs micromamba, to install $(RTC_PACKAGES) from conda-forge."; \
	fi

# The launch tests, on the oldest Triton that the package takes and on the newest release.
# `loadgroup` deals them out one at a time, so that the two longest run side by side.
launch-check: $(READY) hiprtc
	$(BIN)/python -m pip install -q --no-deps --upgrade --target .toolchains/oldest 'triton==3.6.*'
	$(BIN)/python -m pip install -q --no-deps --upgrade --target .toolchains/newest triton
	for triton in oldest newest; do \
		($(COLD) PYTHONPATH=$(abspath .toolchains)/$$triton $(BIN)/pytest -n 2 --dist loadgroup -rs \
			-m ci tests/py/runtime/gpu/test_stand_ins.py) || exit; \
	done

# What `gpu-check` needs beyond torch, Triton and NumPy. They are pure Python, so suit any machine.
gpu-wheels:
	rm -rf .wheels
	$(GPU_PYTHON) -m pip download -q --only-binary=:all: --platform any --python-version 3.11 \
		--dest .wheels '$(XDSL)' pytest tqdm

# The checkout and those wheels, which git ignores, as one file to copy.
gpu-bundle: gpu-wheels
	mkdir -p build
	{ git ls-files --cached --others --exclude-standard; ls .wheels/*; } \
		| tar -czf build/idxc-gpu-check.tar.gz -T -

gpu-check:
	$(GPU_PYTHON) scripts/gpu_check.py $(GPU_CHECK_FLAGS)

gpu-check-rehearsal:
	$(GPU_PYTHON) scripts/gpu_check.py --rehearse $(GPU_CHECK_FLAGS)
