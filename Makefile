PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD ?= .venv-old
# Modules are compiled as they are first used, which is far quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab lint quick test test-long test-old bench

demo: $(VENV)/.demo
	$(BIN)/python notebooks/run.py notebooks/quickstart.ipynb

lab: $(VENV)/.demo
	$(BIN)/jupyter lab notebooks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These tests start no process, so they need none of the fixtures.
quick: lint
	$(BIN)/pytest --noconftest tests/quick -m "not gpu"

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not long"

# Further cases of the slowest tests. Its browser tests need Firefox.
test-long: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m long

# The core tests, on what Colab and Kaggle ship. It needs micromamba.
test-old: $(OLD)/.old
	$(OLD)/bin/python -m pytest --numprocesses 2 --dist loadfile -W ignore::DeprecationWarning @tests/old-stack-tests.txt

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable '.[$*]'
	touch $@

# It fails if installing nbdist changes a package that was there.
$(OLD)/.old: pyproject.toml tests/old-stack.txt
	micromamba create --quiet --yes --prefix ./$(OLD) --override-channels --channel conda-forge \
		python=3.12 pytorch-cpu=2.10 numpy=2.0 pip
	$(OLD)/bin/pip install --quiet --no-compile --requirement tests/old-stack.txt \
		matplotlib pandas pytest pytest-timeout pytest-xdist tqdm
	$(OLD)/bin/pip list --format freeze --exclude nbdist > $(OLD)/before.txt
	$(OLD)/bin/pip install --quiet --editable .
	$(OLD)/bin/pip list --format freeze > $(OLD)/after.txt
	! grep --invert-match --line-regexp --fixed-strings --file $(OLD)/after.txt $(OLD)/before.txt
	touch $@
