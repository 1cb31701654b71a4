# Each target sets up what it needs in .venv. It takes Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Python compiles what it imports, once. Without those files each test process would do it again.
unexport PYTHONDONTWRITEBYTECODE
# A process for each core, with one thread each. Tests of threading ask for more themselves.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)

.PHONY: demo test lint sanitize gpu-report

demo: .venv/.built
	$(BIN)/fastproto demo

test: .venv/.built .venv/.tools
	$(PYTEST)
	$(PYTEST) --simulate-gpu

lint: .venv/.built .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

gpu-report: .venv/.built .venv/.tools
	$(BIN)/python bench/gpu_report.py

# The C++ kernels under AddressSanitizer and UBSan, built apart from the usual ones. It needs GCC.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/.built .venv/.tools
	CXXFLAGS="$(SANITIZERS)" LDFLAGS="$(SANITIZERS)" $(BIN)/python setup.py --quiet \
		build --build-lib build/sanitized --build-temp build/sanitized-objects
	PYTHONPATH=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys --trials 100 -m random_shapes

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.built: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# By its name, pip finds the project installed, and adds the extras without building it again.
.venv/.tools: pyproject.toml constraints.txt | .venv/.built
	$(INSTALL) "fastproto-fewshot[dev,embed,files,plot]"
	touch $@
