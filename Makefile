# Each target builds the environment in .venv first, if it is missing.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
GPU_TESTS ?= tests/gpu

.PRECIOUS: %/.ready
.PHONY: bench test test-slow test-slurm test-cuda test-gpu test-oldest perf lint docs horovod wheels install

bench: $(READY)
	$(BIN)/pytest bench $(ARGS)

test: $(READY)
	$(BIN)/pytest tests -m "not (slow or slurm or gpu)" -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest tests -m slow -n 2 --dist worksteal $(ARGS)

test-slurm: $(READY)
	$(BIN)/pytest tests/launch -m slurm -n 2 $(ARGS)

test-cuda: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" tests/stand_ins/gpu/run pytest tests/gpu --require-gpu -n 2 $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest $(GPU_TESTS) -m "not slurm" --require-gpu $(ARGS)

test-oldest: .venv-oldest/.ready
	$(MAKE) test test-slow VENV=.venv-oldest

perf: $(READY)
	$(BIN)/python -m perf $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python tools/reference.py

horovod: $(READY)
	scripts/build-horovod.sh $(BIN)/python

wheels: $(READY)
	$(BIN)/python tools/offline.py fetch $(ARGS)

install: $(READY)

.venv-oldest/.ready: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	sed -n '/^dependencies/,/^]/ s/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' $< >$(@D)/oldest.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/oldest.txt --editable '.[test]'
	touch $@

%/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
