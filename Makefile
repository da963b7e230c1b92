# Each target sets up what it needs, from make and any python3.
# The newest Python for which vLLM's torch is built. uv fetches it if it is not installed.
PYTHON ?= $(file < .python-version)
UV := .tools/uv/bin/uv
BIN := .venv/bin
READY := .venv/.installed
# The oldest vLLM that Strata supports. The dev group pins the newest.
OLD_VLLM := 0.35.0
OLD := .venv-old-vllm
PEERS := .tools/peers/.installed
STAND_IN := $(BIN)/python -m tests.stand_in
# Beside the tests of CUDA alone, those that run on whichever device there is.
CUDA_TESTS := tests/cuda tests/device tests/worker/test_worker.py \
	tests/vllm_compat/test_live_weights.py tests/storage/test_posix.py

# With no cached bytecode, every server start would compile vLLM and torch anew.
unexport PYTHONDONTWRITEBYTECODE
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo lint test test-quick test-cuda test-old-vllm test-all bench bench-scale gpu soak

demo: $(READY)
	@$(BIN)/python -m benchmarks.demo

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint test-cuda
	$(BIN)/pytest -m "not slow" --durations=10

# What starts no server and needs no CUDA, less the longest simulations.
test-quick: lint
	$(BIN)/pytest -m "not slow" $(addprefix --ignore=tests/,engine cpu_engine benchmarks deploy) \
		--ignore=tests/cli/test_warm.py --ignore=tests/simulator/test_placement.py \
		-k "not readme and not several_engines"

# On the GPU if there is one. Tests that need the stand-in's controls run on it in any case.
test-cuda: $(READY)
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU),0)
	$(STAND_IN) $(BIN)/pytest $(CUDA_TESTS)
else
	$(BIN)/pytest $(CUDA_TESTS)
	$(STAND_IN) $(BIN)/pytest -m stand_in tests/cuda
endif

test-old-vllm: $(OLD)/.installed
	$(OLD)/bin/pytest -m "not slow" tests/vllm_compat tests/test_identity.py tests/simulation \
		tests/engine/test_restore.py

test-all: lint test-cuda test-old-vllm
	$(BIN)/pytest

bench: $(READY)
	$(BIN)/python -m benchmarks.transfers
	$(BIN)/python -m benchmarks.hooks

# As in `make bench-scale ARGS="--workloads documents-2 --repeats 3"`.
bench-scale: $(READY) $(PEERS)
	$(BIN)/python -m benchmarks.scale $(ARGS)

# On a GPU host: the CUDA tests, more of a real server's, and then the benchmarks.
gpu: $(READY)
	nvidia-smi -L
	$(MAKE) test-cuda
	$(BIN)/pytest tests/engine/test_restore.py
	$(BIN)/pytest -m gpu tests/engine
	$(MAKE) bench
	$(BIN)/python -m benchmarks.pipeline

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

# By uv, since pip can refuse vLLM's pins.
$(READY): pyproject.toml .python-version | $(UV)
	$(UV) venv --clear --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --editable '.[gds]' --group dev
	touch $@

$(PEERS): benchmarks/peers/requirements.txt | $(READY)
	$(BIN)/python -m benchmarks.peers --uv $(UV)
	touch $@

$(OLD)/.installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --clear --python $(PYTHON) $(OLD)
	$(UV) pip install --python $(OLD)/bin/python --editable . --group test vllm==$(OLD_VLLM)
	touch $@

# Distributions ship Python without venv or without pip, but seldom without both.
$(UV):
	python3 -m venv .tools/uv && .tools/uv/bin/pip install --quiet uv==0.14.1 || \
	python3 -m pip install --quiet --upgrade --target .tools/uv uv==0.14.1
