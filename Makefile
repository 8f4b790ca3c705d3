PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= build/lowest
EXTRAS := onnx,autoattack,privacy,encryption,tensorboard,wandb,mlflow,timm,transformers,dev
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# Two workers with a thread each: the models are too small to keep two threads busy.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: run test test-all test-lowest quick lint docs gpu gpu-pack gpu-quick

run: .venv/.run
	$(BIN)/fade run $(ARGS)

test: lint
	$(PYTEST) -m "not lengthy"

test-all: lint
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not slow"

# The quick tests on the lowest versions that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install uv
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --resolution lowest-direct --editable ".[$(EXTRAS)]"
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest --numprocesses 2 --dist loadgroup -m "not slow" $(ARGS)

# All that needs a GPU: its tests, speed, accuracy and budgets. A second call carries on.
gpu: .venv/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'No GPU here.')"
	$(INSTALL) ".[benchmark]"
	$(BIN)/pytest -m gpu
	mkdir -p runs
	$(BIN)/python benchmarks/speed.py runs/gpu-speed.jsonl --device cuda
	$(BIN)/python benchmarks/parity.py runs/gpu-parity --device cuda
	$(BIN)/python benchmarks/memory.py runs/gpu-memory.jsonl --device cuda

# For a GPU's machine that has torch and no network: pack here, copy the clone, and check there.
gpu-pack:
	$(PYTHON) scripts/gpu_pack.py $(ARGS)

gpu-quick:
	$(PYTHON) scripts/gpu_quick.py $(ARGS)

# The manual as a site, in build/site/.
docs: .venv/.dev
	$(BIN)/python scripts/reference.py
	$(BIN)/mkdocs build

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$(EXTRAS),docs]"
	touch $@ .venv/.run
