# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
LOWEST_PYTHON ?= 3.10
BIN := .venv/bin
CPP := $(wildcard src/kbit/kernels/cpu/csrc/*)
STEP_KERNELS := (add_norm|gate|attend|merge|down|up|sort|grouped|route|combine|fp8_rows|rotate|reorder|merge_lora|narrow|outer|cross_entropy|.*_gradient)_kernel
CUDA := $(wildcard src/kbit/kernels/cuda/*.cu src/kbit/kernels/cuda/*.cuh)

DRIVER := tests/core_driver.cpp

LM_EVAL := lm-eval sacrebleu portalocker colorama tabulate lxml more_itertools

.PHONY: demo docs test test-thorough test-llama-cpp test-producers test-lm-eval test-peers
.PHONY: lint format sanitize sanitize-gpu check-install test-arm test-windows test-gpu-builds test-lowest

demo: .venv/installed
	rm -rf build/demo
	$(BIN)/kbit quantize HuggingFaceTB/SmolLM2-135M-Instruct --format nf4 --method gptq --output build/demo

docs: .venv/installed
	$(BIN)/mkdocs build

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

# The conformance cases, on cores that are built for other platforms. See docs/platforms.md.
CROSS_arm-gcc := aarch64-linux-gnu-g++
# Plain char is signed on Apple's processors, unlike on Linux.
CROSS_arm-clang := clang++ --target=aarch64-linux-gnu -fsigned-char
CROSS_windows-gcc := x86_64-w64-mingw32-g++
# Clang 14 does not find Debian's MinGW libraries by itself.
MINGW = $(dir $(shell $(CROSS_windows-gcc) -print-libgcc-file-name))
CROSS_windows-clang = clang++ --target=x86_64-w64-mingw32 -Qunused-arguments -L$(MINGW) \
	-isystem $(MINGW)include/c++ -isystem $(MINGW)include/c++/x86_64-w64-mingw32
COMPILERS := gcc clang
QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
# It would send gigabytes through a pipe.
GIGABYTES := tests/kernels/test_grouped_conformance.py::test_a_stack_past_2_to_the_32_values
CONFORMANCE := $(BIN)/python -m pytest -q -p remote_core tests/kernels --deselect $(GIGABYTES)

# $(1) names the build, $(2) is CMake's name of the system, and $(3) has flags for the driver.
define cross_compile
	rm -f build/$(1)/CMakeCache.txt  # it would remember that a compiler was missing
	CXX=$(firstword $(CROSS_$(1))) CXXFLAGS="$(wordlist 2,99,$(CROSS_$(1)))" \
		cmake -S . -B build/$(1) -G "Unix Makefiles" -DCMAKE_SYSTEM_NAME=$(2) -DCMAKE_BUILD_TYPE=Release
	$(MAKE) --silent -C build/$(1) core
	$(CROSS_$(1)) -std=c++17 -O1 -pthread $(3) $(DRIVER) -o build/$(1)/driver.exe
endef

test-arm: $(COMPILERS:%=test-arm-%)
test-windows: $(COMPILERS:%=test-windows-%)

# A Cortex-A53 has no dot products, so it must be offered the portable kernels alone.
test-arm-%: .venv/installed
	$(call cross_compile,arm-$*,Linux)
	$(CONFORMANCE) -k cpu-neon --driver "$(QEMU) -cpu neoverse-n1 build/arm-$*/driver.exe build/arm-$*/_core.so"
	$(CONFORMANCE) -k cpu- --driver "$(QEMU) -cpu cortex-a53 build/arm-$*/driver.exe build/arm-$*/_core.so"

test-windows-%: .venv/installed
	$(call cross_compile,windows-$*,Windows,-static)
	WINEPREFIX="$(CURDIR)/build/wine" WINEDEBUG=-all \
		$(CONFORMANCE) -k cpu- --driver "wine build/windows-$*/driver.exe build/windows-$*/_core.pyd"

# Every kernel for every GPU architecture, within its shared memory. It needs no GPU.
test-gpu-builds: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2 --maxschedchunk 1 -m '' tests/kernels/test_gpu_builds.py

# The suite on the oldest Python, with each lower bound of pyproject.toml as a pin.
test-lowest: build/lowest/installed
	build/lowest/venv/bin/python -m pytest --numprocesses 2 --maxschedchunk 2

# pip would take hours to find versions of the other packages that go with these.
build/lowest/installed: pyproject.toml $(CPP) | .venv/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D)/uv uv
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(@D)/pins.txt
	$(@D)/uv/bin/uv venv --clear --seed --python $(LOWEST_PYTHON) $(@D)/venv
	$(@D)/uv/bin/uv pip install --quiet --compile-bytecode --python $(@D)/venv \
		--constraint $(@D)/pins.txt --editable ".[dev]"
	touch $@

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(CUDA) $(DRIVER)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP) $(CUDA) $(DRIVER)

# Python is not built with AddressSanitizer, so its runtime must be loaded first; and Python leaks.
sanitize: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitize . \
		-C cmake.define.KBIT_SANITIZE=ON -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		$(BIN)/python -m pytest tests/kernels -k cpu- --capture=sys \
		--core build/sanitize/kbit/kernels/cpu/_core.so

# Without PyTorch's allocator, each tensor is an allocation whose ends memcheck knows. With a filter,
# racecheck (CUDA 13.0) crashes in cuBLAS, also without kbit. Cases that use that are left out, and so
# are CUDA graphs, which need that allocator.
sanitize-gpu: .venv/installed
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name 'regex=^(few_rows|many_rows|persistent|int8_matmul|int8_rows|outliers|$(STEP_KERNELS))$$' \
			$(BIN)/python -m pytest tests/kernels/test_gpu_hopper.py tests/kernels/test_conformance.py \
			tests/kernels/test_step_conformance.py tests/kernels/test_grouped_conformance.py \
			tests/kernels/test_fp8_conformance.py tests/kernels/test_compact_gpu_conformance.py \
			-k '(hopper or cuda or ((test_step or grouped) and triton and not project)) and not test_gradients and not fused_blocks' || exit; \
	done

# Installs into a new environment in each way that a user might. The git URL takes the last commit.
check-install: .venv/installed
	$(BIN)/python -m pytest --verbose --capture=no tests/check_install.py

# The install also compiles the C++ core.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/*.pth) $(CPP)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable ".[dev]"
	touch $@
