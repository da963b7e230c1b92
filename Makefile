# Each target sets up what it needs, from Python 3.11 or newer and make.
PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
READY := .venv/.installed

# With no cached bytecode, every server start would compile vLLM and torch anew.
unexport PYTHONDONTWRITEBYTECODE
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo lint test test-all bench gpu soak

demo: $(READY)
	@$(BIN)/python -m benchmarks.demo

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -m "not slow" --durations=10

test-all: lint
	$(BIN)/pytest

bench: $(READY)
	$(BIN)/python -m benchmarks.transfers
	$(BIN)/python -m benchmarks.hooks

# The tests of the device, the worker and a real server, on a GPU, and then the benchmarks.
gpu: $(READY)
	nvidia-smi -L
	$(BIN)/pytest tests/device tests/worker tests/engine/test_restore.py
	$(BIN)/pytest -m cuda tests/engine
	$(MAKE) bench

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

# By uv, since pip can refuse vLLM's pins.
$(READY): pyproject.toml | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --editable '.[gds]' --group dev
	touch $@

# Distributions ship Python without venv or without pip, but seldom without both.
$(UV):
	$(PYTHON) -m venv .tools/uv && .tools/uv/bin/pip install --quiet uv==0.14.0 || \
	$(PYTHON) -m pip install --quiet --upgrade --target .tools/uv uv==0.14.0
