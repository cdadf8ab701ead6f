PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0

.PHONY: test lint

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras, so that the demo does not install the test tools.
.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH) -e ".[$*]"
	touch $@

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q
	OARLOCK_TRANSPORT=gloo $(BIN)/pytest -q -m ranks
