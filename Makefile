PYTHON ?= python3
# Each has servers of its own, and spends much of its time waiting for them.
WORKERS ?= 3
# Empty runs the chart's pods as plain processes, which needs neither root nor buildah.
IMAGE ?= --image
BIN := .venv/bin
# The order of a set of strings is part of what a seeded test must repeat.
PYTEST := PYTHONHASHSEED=0 $(BIN)/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-all lint format

demo: .venv/installed
	$(BIN)/queueledger demo --kafka

test: .venv/installed
	$(PYTEST) -m "not slow" $(TESTS)

test-all: .venv/installed
	$(PYTEST) $(IMAGE) $(TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@
