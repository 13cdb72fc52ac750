PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Modules are compiled as they are first used, which is far quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test bench

demo: $(VENV)/.demo
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb

lab: $(VENV)/.demo
	$(BIN)/jupyter lab notebooks

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable '.[$*]'
	touch $@
