PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -q
ON_SERVERS := tests/e2e tests/contract tests/observability
SLOW_BUILDS ?= b11434

.PHONY: demo test test-extended test-builds test-templates test-clients lint

demo: .venv/demo
	$(BIN)/usher demo

test: .venv/dev
	$(BIN)/python -m tests.rig b9222
	$(PYTEST) tests/unit tests/sim --cov policies --cov-branch --cov-fail-under 90 --cov-report term:skip-covered
	$(PYTEST) $(ON_SERVERS) -m "not slow and not extended"

# The first run compiles two servers, which takes about 20 minutes on two cores.
test-extended: .venv/dev
	$(BIN)/python -m tests.rig b9222 b9864 b11434
	$(PYTEST) -m "extended and not clients" --build b11434

test-builds: .venv/dev
	$(BIN)/python -m tests.rig b9864 $(SLOW_BUILDS)
	$(PYTEST) $(ON_SERVERS) -m "not slow and not extended" --build b9864
	for build in $(SLOW_BUILDS); do $(PYTEST) $(ON_SERVERS) -m "not extended and not templates" --build $$build || exit; done

test-templates: .venv/dev
	$(PYTEST) -m templates --build b11434

test-clients: .venv/dev
	$(BIN)/python -m tests.rig b11434
	$(PYTEST) tests/clients --build b11434

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	for platform in linux darwin win32; do $(BIN)/mypy --platform $$platform --cache-dir .mypy_cache/$$platform || exit; done
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@
