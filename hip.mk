# The GPU compilers that the tests drive with no card, and the one command for a card.

TOOLCHAINS := .toolchains/rtc
RTC_PACKAGES := hip-runtime-amd=6.3.3 cuda-nvrtc=13.0
# A GPU machine brings its own torch, so `gpu-check` installs nothing.
GPU_PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)

.PHONY: hiprtc gpu-check gpu-check-rehearsal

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

gpu-check:
	$(GPU_PYTHON) scripts/gpu_check.py $(GPU_CHECK_FLAGS)

gpu-check-rehearsal:
	$(GPU_PYTHON) scripts/gpu_check.py --rehearse $(GPU_CHECK_FLAGS)
