PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint benchmark paper experiments experiments-quick

demo: .venv/examples.installed
	$(BIN)/python examples/radon.py

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist worksteal

test-long: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist worksteal -m long

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

paper: .venv/paper.installed
	$(BIN)/python -m paper.build

experiments: .venv/paper.installed .venv/dev.installed
	$(BIN)/python -m paper.experiments
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks scale

experiments-quick: .venv/paper.installed
	$(BIN)/python -m paper.experiments --quick $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
