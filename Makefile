# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
BIN := .venv/bin
CPP := $(wildcard src/kbit/kernels/cpu/csrc/*)
STEP_KERNELS := (add_norm|gate|attend|merge|down|up|sort|grouped|route|combine|fp8_rows|rotate|.*_gradient)_kernel
CUDA := $(wildcard src/kbit/kernels/cuda/*.cu src/kbit/kernels/cuda/*.cuh)

LM_EVAL := lm-eval sacrebleu portalocker colorama tabulate lxml more_itertools

.PHONY: demo test test-thorough test-llama-cpp test-producers test-lm-eval test-peers
.PHONY: lint format sanitize sanitize-gpu check-install

demo: .venv/installed
	rm -rf build/demo
	$(BIN)/kbit quantize HuggingFaceTB/SmolLM2-135M-Instruct --format nf4 --method gptq --output build/demo

# Tests are dealt out two at a time, or one worker would get all the slow ones.
test: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2 --maxschedchunk 2

test-thorough: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2 --maxschedchunk 2 -m thorough

# GGUF files against llama.cpp's own programs. They come from conda-forge, so this needs micromamba.
test-llama-cpp: .venv/installed build/llama.cpp/installed
	PATH="$(CURDIR)/build/llama.cpp/bin:$$PATH" \
		$(BIN)/python -m pytest -m thorough tests/checkpoint/test_llama_cpp.py

build/llama.cpp/installed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels \
		--channel conda-forge "llama.cpp=*=cpu*"
	touch $@

# Files from llm-compressor and AutoRound, whose pins conflict with kbit's extras.
test-producers: .venv/installed
	$(BIN)/python tests/producers.py --install build/producers
	KBIT_PRODUCERS=build/producers $(BIN)/python -m pytest -m thorough tests/checkpoint/test_producers.py

test-lm-eval: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/lm-eval $(LM_EVAL)
	PYTHONPATH=build/lm-eval $(BIN)/python -m pytest -m thorough tests/integrations/test_lm_eval.py

test-peers: test-llama-cpp test-producers test-lm-eval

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

# Python is not built with AddressSanitizer, so its runtime must be loaded first; and Python leaks.
sanitize: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitize . \
		-C cmake.define.KBIT_SANITIZE=ON -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		$(BIN)/python -m pytest tests/kernels -k cpu- --capture=sys \
		--core build/sanitize/kbit/kernels/cpu/_core.so

# Without PyTorch's allocator, each tensor is an allocation whose ends memcheck knows. With a filter,
# racecheck (CUDA 13.0) crashes in cuBLAS, also without kbit, so cases that use that are left out.
sanitize-gpu: .venv/installed
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name 'regex=^(few_rows|many_rows|int8_matmul|outliers|$(STEP_KERNELS))$$' \
			$(BIN)/python -m pytest tests/kernels/test_gpu_hopper.py tests/kernels/test_conformance.py \
			tests/kernels/test_step_conformance.py tests/kernels/test_grouped_conformance.py \
			tests/kernels/test_fp8_conformance.py tests/kernels/test_compact_gpu_conformance.py \
			-k '(hopper or cuda or ((test_step or grouped) and triton and not project)) and not test_gradients' || exit; \
	done

# Installs into a new environment in each way that a user might. The git URL takes the last commit.
check-install: .venv/installed
	$(BIN)/python -m pytest --verbose --capture=no tests/check_install.py

# The install also compiles the C++ core.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/*.pth) $(CPP)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
