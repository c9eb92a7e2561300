PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -q
ON_SERVERS := tests/e2e tests/contract tests/observability tests/search/test_real.py
# These guard against wrong answers, open doors and longer waits.
SAFETY := $(patsubst %,tests/e2e/test_%.py,unsafe_state non_finite faults access slot_routes no_harm agents) \
	tests/contract/test_server_log.py tests/search/test_real.py
SLOW_BUILDS ?=
AGENTS ?=

.PHONY: demo test rig test-offline test-safety test-slow test-extended test-builds test-all test-templates test-clients \
	agents-day packages lint

demo: .venv/demo
	$(BIN)/usher demo

# The first run compiles llama-server, and runs the tests that need no server meanwhile.
test: .venv/dev
	$(MAKE) --no-print-directory --jobs 2 rig test-offline
	$(PYTEST) $(ON_SERVERS) -m "not slow and not extended"

rig: .venv/dev
	$(BIN)/python -m tests.rig b11434

test-offline: .venv/dev
	$(PYTEST) tests/unit tests/sim tests/search -m "not slow" \
		--cov policies --cov-branch --cov-fail-under 90 --cov-report term:skip-covered
	$(PYTEST) tests/tuning # apart, since tracing for coverage makes its long runs many times slower

test-safety: rig
	$(PYTEST) $(SAFETY) -m "slow and not extended"
	$(PYTEST) tests/differential -k "divided and not no-ram and not dense"

test-slow: rig
	$(PYTEST) $(ON_SERVERS) -m "slow and not extended and not templates"

test-extended: .venv/dev
	$(BIN)/python -m tests.rig b9222 b9864 b11434
	$(PYTEST) -m "extended and not clients"

test-builds: .venv/dev
	$(BIN)/python -m tests.rig b9222 b9864
	for build in b9222 b9864; do $(PYTEST) $(ON_SERVERS) -m "not slow and not extended" --build $$build || exit; done
	for build in $(SLOW_BUILDS); do \
		$(PYTEST) $(ON_SERVERS) -m "slow and not extended and not templates" --build $$build || exit; done

test-all: lint test test-slow packages test-extended test-builds

# For the tests of the page, the Prometheus files, the image and the balancer.
packages:
	xargs -a .ci/packages.txt .ci/install

test-templates: rig
	$(PYTEST) -m templates

test-clients: rig
	$(PYTEST) tests/clients

agents-day: rig
	$(BIN)/python -m tests.clients.day $(AGENTS)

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
