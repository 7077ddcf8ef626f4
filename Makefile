PYTHON ?= python3
BIN := .venv/bin
VERSION := $(shell $(PYTHON) -c "import sys; print(*sys.version_info[:2], sep='.')")

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/tipi demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# An environment that another Python made is replaced.
.venv/python-$(VERSION):
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/installed: .venv/python-$(VERSION) pyproject.toml
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
