# Each target sets up what it needs in .venv. It takes Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)

.PHONY: demo test lint sanitize

demo: .venv/.built
	$(BIN)/fastproto demo

test: .venv/.built .venv/.tools
	$(BIN)/pytest

lint: .venv/.built .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The C++ kernels under AddressSanitizer and UBSan, built apart from the usual ones. It needs GCC.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/.built .venv/.tools
	CXXFLAGS="$(SANITIZERS)" LDFLAGS="$(SANITIZERS)" $(BIN)/python setup.py --quiet \
		build --build-lib build/sanitized --build-temp build/sanitized-objects
	PYTHONPATH=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys --trials 100 tests/test_random_shapes.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.tools: pyproject.toml constraints.txt | .venv/.built
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,files,plot]"
	touch $@
