PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q
WHEELS ?= .wheels
IMAGE_PYTHON ?= 3.12
IMAGE_JAX ?= 0.11.2

.PHONY: demo test slow parity services lint tpu cuda wheels gpu rehearsal

demo: $(VENV)/.core
	$(BIN)/transformer train tiny

test: $(VENV)/.test
	$(PYTEST) -n 2 --dist loadfile $(TESTS)

slow: $(VENV)/.test
	$(PYTEST) -n 2 -m slow $(TESTS)

parity: $(VENV)/.test $(VENV)/.parity
	$(PYTEST) -n 2 -m "parity or browser" $(TESTS)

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
	LD_LIBRARY_PATH="$(LIBCUDA):$$LD_LIBRARY_PATH" .venv-cuda/bin/python -m pytest -q -m cuda tests/train/tools

# What a GPU image with no network may lack, for `make gpu` there.
wheels: $(VENV)/.core
	$(BIN)/python .ci/wheels.py gather "$(WHEELS)" --python $(IMAGE_PYTHON) --jax $(IMAGE_JAX)

# Downloads nothing and changes no environment. It uses the virtual environment if there is one, and else $(PYTHON).
gpu:
	@PYTHON="$(firstword $(wildcard $(BIN)/python) $(PYTHON))" .ci/gpu

# `make gpu` on a CPU at tiny shapes, in an imitation of such an image.
rehearsal: wheels .venv-image/.ready
	PYTHON=.venv-image/bin/python REHEARSAL=1 PIP_NO_INDEX=1 .ci/gpu

# conda-forge has a small CPU build of PyTorch.
.venv-image/.ready: .ci/image.txt
	rm -rf .venv-image
	micromamba create -q -y -p "$(CURDIR)/.venv-image" -c conda-forge python=$(IMAGE_PYTHON) pip 'pytorch=2.10=cpu_generic*'
	.venv-image/bin/python -m pip install -q jax==$(IMAGE_JAX) -r .ci/image.txt
	@touch $@

$(VENV)/.core: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(addprefix $(VENV)/.,test lint parity services): $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install -q -e ".[$*]"
	@touch $@
