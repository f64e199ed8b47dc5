PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TESTS ?= --numprocesses auto --maxprocesses 4 --dist worksteal

# .ci/run installs geckodriver and mediamtx there. Tests skip if a program is not on PATH.
export PATH := $(PATH):$(abspath $(VENV))/programs/bin

.PHONY: demo test gpu lint format

demo: $(INSTALLED)
	$(BIN)/tfusion demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -rfEs $(TESTS)

# On a CUDA GPU: the tests marked gpu, then the benchmarks, into log/gpu-results.md. DATA holds Market-1501.
gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py $(if $(DATA),--root $(DATA)) $(if $(WEIGHTS),--weights $(WEIGHTS))

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(INSTALLED): setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
