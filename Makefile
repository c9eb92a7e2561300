PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -q

.PHONY: demo test test-extended test-builds test-clients lint

demo: .venv/demo
	$(BIN)/usher demo

test: .venv/dev
	$(BIN)/python -m tests.rig b9222
	$(PYTEST) -m "not extended and not clients"

# The first run compiles two servers, which takes about 20 minutes on two cores.
test-extended: .venv/dev
	$(BIN)/python -m tests.rig b9222 b9864 b11434
	$(PYTEST) -m "extended and not clients"

test-builds: .venv/dev
	$(BIN)/python -m tests.rig b9864 b11434
	$(PYTEST) tests/e2e -m "not extended and not clients" --build b9864
	$(PYTEST) tests/e2e -m "not extended and not clients" --build b11434

test-clients: .venv/dev
	$(BIN)/python -m tests.rig b9222
	$(PYTEST) tests/clients

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@
