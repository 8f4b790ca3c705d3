PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= build/lowest
ARM64 := $(CURDIR)/build/arm64
ARM64_PAGE ?= 16384
EXTRAS := onnx,autoattack,privacy,encryption,tensorboard,wandb,mlflow,timm,transformers,dev
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# Two workers with a thread each: the models are too small to keep two threads busy.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: run test test-all test-lowest quick lint docs gpu gpu-pack gpu-quick arm64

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

# An emulated arm64 device, installed as the manual says, trains for a server on this machine.
arm64: .venv/.dev $(ARM64)/root/usr/bin/python3
	PYTHON=$(ARM64)/root/usr/bin/python3 PREFIX=$(ARM64)/device PIP_COMPILE=0 PIP_QUIET=1 \
		sh docker/install.sh device
	rm -rf $(ARM64)/check
	QEMU_PAGESIZE=$(ARM64_PAGE) OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/python scripts/arm64.py $(ARM64)/device $(ARM64)/check

$(ARM64)/root/usr/bin/python3:
	sh scripts/arm64_emulator.sh $(ARM64)/root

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
