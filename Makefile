PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test slow parity services lint tpu cuda gpu

demo: $(VENV)/.core
	$(BIN)/transformer train tiny

test: $(VENV)/.test
	$(PYTEST) -n 2 --dist loadfile

slow: $(VENV)/.test
	$(PYTEST) -n 2 -m slow $(TESTS)

parity: $(VENV)/.test $(VENV)/.parity
	$(PYTEST) -n 2 -m "parity or browser"

# Cloud clients and trackers call outside hosts unasked, so these tests get a network with only loopback.
services: $(VENV)/.test $(VENV)/.services
	unshare -rn sh -c 'ip link set lo up && $(PYTEST) -n 2 -m services $(TESTS)'

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# libtpu makes JAX look for a TPU, so it gets an environment of its own.
tpu:
	test -x .venv-tpu/bin/pip || $(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/pip install -q -e ".[tpu]" pytest hypothesis
	.venv-tpu/bin/python -m pytest -q -m tpu tests/train/tools/test_compilers.py

# cuDNN plans for an absent card with these versions only, and needs NVIDIA's libcuda.so.1 in LIBCUDA. Python 3.12.
cuda:
	test -x .venv-cuda/bin/pip || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install -q -e ".[cuda]" jax==0.12.1 nvidia-cudnn-cu12==9.23.2.1 pytest hypothesis
	LD_LIBRARY_PATH="$(LIBCUDA):$$LD_LIBRARY_PATH" .venv-cuda/bin/python -m pytest -q -m cuda tests/train/tools/test_compilers.py

# Installs and downloads nothing: it uses the virtual environment if there is one, and else $(PYTHON) as it is.
gpu:
	@PYTHON="$(firstword $(wildcard $(BIN)/python) $(PYTHON))" DATA="$(DATA)" TOKENIZER="$(TOKENIZER)" .ci/gpu

$(VENV)/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(addprefix $(VENV)/.,test lint parity services): $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install -q -e ".[$*]"
	@touch $@
