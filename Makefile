PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo lab test

demo: $(VENV)/.demo
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb

lab: $(VENV)/.demo
	$(BIN)/jupyter lab notebooks

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[$*]'
	touch $@
