# Each target sets up what it needs in .venv. It takes Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)

.PHONY: demo test lint

demo: .venv/.built
	$(BIN)/fastproto demo

test: .venv/.built .venv/.tools
	$(BIN)/pytest

lint: .venv/.built .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.tools: pyproject.toml constraints.txt | .venv/.built
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,files,plot]"
	touch $@
