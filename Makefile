# Each target builds the environment in .venv first, if it is missing.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: bench test test-slurm test-gpu perf lint horovod install

bench: $(READY)
	$(BIN)/pytest bench $(ARGS)

test: $(READY)
	$(BIN)/pytest tests -m "not slurm and not gpu" -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slurm: $(READY)
	$(BIN)/pytest tests/test_slurm.py -n 2 $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest tests -m gpu --require-gpu $(ARGS)

perf: $(READY)
	$(BIN)/python -m perf $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

horovod: $(READY)
	scripts/build-horovod.sh $(BIN)/python

install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
