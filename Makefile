# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
BIN := .venv/bin
CPP := $(wildcard src/kbit/kernels/cpu/csrc/*)
CUDA := $(wildcard src/kbit/kernels/cuda/*.cu src/kbit/kernels/cuda/*.cuh)

.PHONY: demo test lint format

demo: .venv/installed
	rm -rf build/demo
	$(BIN)/kbit quantize HuggingFaceTB/SmolLM2-135M-Instruct --format nf4 --method rtn --output build/demo

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(CUDA)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP) $(CUDA)

# The install also compiles the C++ core.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/*.pth) $(CPP)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
