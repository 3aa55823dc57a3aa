PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test slow parity lint tpu gpu

demo: $(VENV)/.core
	$(BIN)/transformer train tiny

test: $(VENV)/.test
	$(PYTEST) -n 2 --dist loadfile

slow: $(VENV)/.test
	$(PYTEST) -n 2 -m slow

parity: $(VENV)/.test $(VENV)/.parity
	$(PYTEST) -n 2 -m "parity or browser"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# libtpu makes JAX look for a TPU, so it gets an environment of its own.
tpu:
	test -x .venv-tpu/bin/pip || $(PYTHON) -m venv .venv-tpu
	.venv-tpu/bin/pip install -q -e ".[tpu]" pytest hypothesis
	.venv-tpu/bin/python -m pytest -q -m tpu tests/test_tpu.py

# Installs and downloads nothing: it uses the virtual environment if there is one, and else $(PYTHON) as it is.
gpu: RUN = PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	TRANSFORMER_TEST_GPU=1 TRANSFORMER_TEST_DATA="$(DATA)" $(RUN) -m pytest -q -rs -s -m gpu tests/test_gpu.py
	@if $(RUN) -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu")'; then \
		$(RUN) -m train.cli bench train --shape gpt2 --peers --rounds 5; \
	else echo "No GPU: the benchmark is skipped."; fi

$(VENV)/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(addprefix $(VENV)/.,test lint parity): $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install -q -e ".[$*]"
	@touch $@
