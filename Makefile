PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-gpu lint

# The time budget only matters on a slow processor.
demo: .venv/core-installed
	$(BIN)/moe-autotune tune granite-3.0-1b-a400m --time-budget 90s -o tuned/
	$(BIN)/python benchmarks/serve_from_cache.py tuned/

# One thread each, because the test processes already fill the cores.
test: .venv/tests-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile -m "not gpu" $(ARGS)

test-gpu: .venv/tests-installed
	$(BIN)/python -m pytest -q -m gpu $(ARGS)

lint: .venv/tests-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/core-installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

.venv/tests-installed: .venv/core-installed tests/requirements.txt tests/requirements-engines.txt
	$(PIP) --editable '.[flashinfer,plot,hub,ray]' --requirement tests/requirements.txt
	$(PIP) --no-deps --requirement tests/requirements-engines.txt
	touch $@
