PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest

.PHONY: demo test test-lowest lint notebook bench

demo: .venv/installed
	$(BIN)/packlight fit

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# Every dependency at the lowest version that pyproject.toml allows, in an environment of its own.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -nE 's/^    "([a-z0-9-]+)[^>]*>=([0-9.]+).*/\1==\2/p' pyproject.toml >$(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install -q -c $(LOWEST)/versions.txt -e ".[dev]"
	$(LOWEST)/bin/pytest -q -n 2 --dist worksteal -m 'not slow'

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebook: .venv/installed
	$(BIN)/pip install -q -e ".[notebooks]"
	$(BIN)/jupyter lab notebooks

bench: .venv/installed
	$(BIN)/pip install -q -e ".[bench,serve]"
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/default_step.py
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/memory.py

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
