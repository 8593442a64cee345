PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
ENGINES ?= build/engines
ENGINES_PIP := $(ENGINES)/bin/python -m pip install --quiet

.PHONY: install demo test test-all test-gpu test-export lint accuracy

install: $(READY)

# torch goes in first and alone, so that nothing else chooses its version.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST)

test-all: $(READY)
	$(PYTEST) --matrix

test-gpu: $(READY)
	$(BIN)/python -m pytest --gpu -m gpu

# The engines go in without their own lists of packages, which pull in CUDA. megatron-core's wheel
# is marked for Python 3.12, but its parser runs on 3.11 too.
$(ENGINES)/.installed: Makefile pyproject.toml
	$(PYTHON) -m venv --clear $(ENGINES)
	$(ENGINES_PIP) torch==2.13.0
	$(ENGINES_PIP) --editable ".[train]" pytest pytest-timeout setuptools wheel einops hjson \
		httpx msgpack ninja py-cpuinfo grain==0.2.18 renderers==0.1.12 pillow tensorboard
	$(ENGINES_PIP) --no-deps torchtitan==0.4.0 attn-gym==0.0.17 spmd_types==0.3.1 \
		torch_checkpointing==0.1.1 torch_remat==0.2.2 triton
	$(ENGINES_PIP) --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: \
		--target "$$(echo $(ENGINES)/lib/python*/site-packages)" megatron-core==0.21.0
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(ENGINES_PIP) --no-deps --no-build-isolation deepspeed==0.20.3
	touch $@

test-export: $(ENGINES)/.installed
	$(ENGINES)/bin/python -m pytest tests/test_export_engines.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py
