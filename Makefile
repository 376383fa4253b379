PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
NATIVE := $(shell find native -name '*.cpp' -o -name '*.hpp' -o -name '*.h' -o -name '*.cu*')
SENTENCES := $(wildcard ../shared/data/semeval2010-task8/TEST_FILE_FULL.TXT)
DEMO := build/demo
# Each worker takes a run of neighbouring tests, which mostly need the same bundles.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# Python compiles a module when it is first imported, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install-all fuzz gpu-check gpu-kit bench bench-layers bench-streams bench-serve
.PHONY: test-slow test-slow-python test-native test-sanitizers test-processors test-installs
.PHONY: test-gpu-rehearsal

demo: .venv/.rnnx
	@printf '\n== Export the trained AttBiLSTM to ONNX, and check it against PyTorch\n'
	$(BIN)/rnnx export --model attbilstm --out $(DEMO)/attbilstm.rnnx
	@printf '\n== Compile the TensorRT plans (they are built, not run)\n'
	$(BIN)/rnnx build $(DEMO)/attbilstm.rnnx --out-dir $(DEMO)/plans
	@printf '\n== Count their kernel launches, beside those of the plain graph\n'
	$(BIN)/python -m rnnx.benchmarks.launches $(DEMO)/attbilstm.rnnx
	@printf '\n== Label sentences on the fused CPU engine\n'
	$(BIN)/rnnx predict $(DEMO)/attbilstm.rnnx examples/sentences.txt --engine cpu
	@printf '\n== Benchmark beside the stock runtimes\n'
	$(BIN)/rnnx bench $(DEMO)/attbilstm.rnnx --engine cpu $(addprefix --data ,$(SENTENCES))

test: .venv/.rnnx .venv/.tools .venv/.cuda
	$(PYTEST)

lint: .venv/.rnnx .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) examples/*.c examples/*.cpp benchmarks/grid/*.cpp

install-all: .venv/.rnnx .venv/.tools .venv/.cuda .venv/.ray $(BIN)/tritonserver

# .ci/run runs these five parts itself, to overlap them with its other stages.
test-slow: test-slow-python
	$(MAKE) --jobs 2 --output-sync test-sanitizers test-processors test-installs test-gpu-rehearsal

test-slow-python: install-all
	$(PYTEST) -m slow

test-native: test-sanitizers test-processors

test-sanitizers: .venv/.rnnx .venv/.tools .venv/.cuda
	bash .ci/native sanitizers

test-processors:
	bash .ci/native processors

test-installs: .venv/.rnnx .venv/.tools
	bash .ci/installs

test-gpu-rehearsal: .venv/.cuda
	bash .ci/gpu-rehearsal

fuzz: .venv/.rnnx .venv/.tools
	bash .ci/fuzz 600

gpu-check: .venv/.rnnx .venv/.tools
	$(PIP) --editable '.[cuda,ort-cuda]'
	$(BIN)/python tests/gpu_check.py $(addprefix --data ,$(SENTENCES))

gpu-kit:
	bash .ci/gpu-offline prepare $(SENTENCES)

bench: .venv/.rnnx .venv/.bench
	$(BIN)/python -m rnnx.benchmarks --data ../shared/data --out build/bench

bench-layers: .venv/.rnnx
	$(BIN)/python -m rnnx.benchmarks.layers

bench-streams: .venv/.rnnx
	$(PIP) --no-deps silero-vad==6.3
	$(BIN)/python -m rnnx.benchmarks.streams --out build/bench

bench-serve: .venv/.rnnx .venv/.serve $(BIN)/tritonserver
	$(BIN)/python -m rnnx.benchmarks.serving --out build/bench

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rnnx needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.rnnx: pyproject.toml constraints.txt CMakeLists.txt native/CMakeLists.txt $(wildcard native/cmake/*) $(NATIVE) | $(BIN)/pip
	@echo 'Installing rnnx into .venv; the first time takes a few minutes.'
	$(PIP) --editable '.[trt-rtx]'
	@touch $@

# The extras' packages are named here, because asking for an extra would compile rnnx again.
.venv/.bench: constraints.txt | $(BIN)/pip
	$(PIP) matplotlib openvino
	@touch $@

.venv/.serve: constraints.txt | $(BIN)/pip
	$(PIP) httptools orjson prometheus-client uvicorn uvloop 'tritonclient[grpc,http]'
	@touch $@

.venv/.ray: constraints.txt | $(BIN)/pip
	$(PIP) 'ray[data,serve]' selenium
	@touch $@

$(BIN)/tritonserver: .ci/triton | $(BIN)/pip
	bash .ci/triton .venv

.venv/.tools: constraints.txt .venv/.bench .venv/.serve | $(BIN)/pip
	$(PIP) build clang-format hypothesis import-linter mypy nlohmann-json pyarrow pytest \
		pytest-xdist ruff tensorrt-lean-cu13
	@touch $@

# These get a folder of their own, because a PyTorch with CUDA pins other versions of them.
.venv/.cuda: | $(BIN)/pip
	$(PIP) --no-deps --upgrade --target .venv/cuda nvidia-cuda-nvrtc==13.0.88 \
		nvidia-cuda-runtime==13.0.96
	@touch $@
