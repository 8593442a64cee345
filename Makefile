PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
ENGINES ?= build/engines
ENGINES_PIP := $(ENGINES)/bin/python -m pip install --quiet
SERVERS ?= build/servers
SERVERS_PIP := $(SERVERS)/bin/python -m pip install --quiet

.PHONY: install demo test test-all test-gpu test-export test-export-training test-export-serving lint accuracy bench bench-gpu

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
		httpx msgpack ninja py-cpuinfo grain==0.2.18 renderers==0.1.12 pillow tensorboard \
		accelerate
	$(ENGINES_PIP) --no-deps torchtitan==0.4.0 attn-gym==0.0.17 spmd_types==0.3.1 \
		torch_checkpointing==0.1.1 torch_remat==0.2.2 triton
	$(ENGINES_PIP) --no-deps --ignore-requires-python --python-version 3.12 --only-binary :all: \
		--target "$$(echo $(ENGINES)/lib/python*/site-packages)" megatron-core==0.21.0
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(ENGINES_PIP) --no-deps --no-build-isolation deepspeed==0.20.3
	touch $@

# The same for the serving engines, with only the packages that their parsers import.
$(SERVERS)/.installed: Makefile pyproject.toml
	$(PYTHON) -m venv --clear $(SERVERS)
	$(SERVERS_PIP) torch==2.13.0
	$(SERVERS_PIP) --editable . pytest pytest-timeout transformers==5.19.0 aiohttp anthropic \
		blake3 cachetools cbor2 cloudpickle einops fastapi gguf ijson jsonschema loguru \
		mistral_common model-hosting-container-standards msgspec nvidia-ml-py openai orjson \
		partial-json-parser pillow prometheus-fastapi-instrumentator protobuf py-cpuinfo pybase64 \
		python-json-logger python-multipart pyzmq requests sentencepiece setproctitle uvicorn \
		uvloop watchfiles
	$(SERVERS_PIP) --no-deps vllm==0.35.0 vllm-router==0.1.17 sglang==1.0.1 sglang-router==0.3.2 \
		apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1 "llguidance<1.8" meteorjson oss-harmony \
		triton xgrammar==0.2.9
	if command -v micromamba > /dev/null; then micromamba create --quiet --yes \
		--prefix "$(abspath $(SERVERS))/llama.cpp" --channel conda-forge "llama.cpp=9222=cpu*"; fi
	touch $@

test-export: test-export-training test-export-serving

test-export-training: $(ENGINES)/.installed
	$(ENGINES)/bin/python -m pytest tests/test_export_engines.py

test-export-serving: $(SERVERS)/.installed
	PATH="$(abspath $(SERVERS))/bin:$(abspath $(SERVERS))/llama.cpp/bin:$$PATH" \
		python -m pytest tests/test_export_servers.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(ENGINES)/.installed
	$(ENGINES)/bin/python benchmarks/speed.py $(BENCH)

# With the Python that has the machine's own build of torch.
bench-gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/speed_gpu.py
	PYTHONPATH=src $(PYTHON) benchmarks/offloading_gpu.py

accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py
