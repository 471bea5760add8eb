# Every target but gpu-check sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
READY := $(VENV)/.ready
NATIVE := CMakeLists.txt setup.py _varattn_hook.py $(wildcard csrc/*.h csrc/cpu/*)

.PHONY: demo test test-exhaustive test-floor test-quick lint cuda-build test-sanitized test-emulated test-frameworks test-pretrained tiles-check test-oldest tiles-check-oldest gpu-check clean

demo: $(READY)
	$(BIN)/varattn compare

# Of the slow cases in tests/sample.py, it runs the share that this hexadecimal number picks.
# PYTEST_ARGS='-k name' picks tests.
SHARE ?= $(shell git rev-parse HEAD 2>/dev/null)
test: $(READY)
	$(PYTEST) --share=$(SHARE) $(PYTEST_ARGS)

# Every share.
test-exhaustive: $(READY)
	$(PYTEST) $(PYTEST_ARGS)

# For everyday work, in under two minutes on two cores. tests/quick.py says what it leaves out.
test-quick: $(READY)
	$(PYTEST) -q --quick $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# $(call build,FOLDER,OPTIONS) builds in build/FOLDER.
build = $(BIN)/cmake -S . -B build/$(1) -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN)/ninja) \
	--no-warn-unused-cli -DPython_EXECUTABLE=$(abspath $(BIN)/python) $(2) \
	&& $(BIN)/cmake --build build/$(1)

# Compiles a sample of the CUDA kernels with nvcc, for profilers and as a check. Calls use NVRTC.
ARCHITECTURES ?= 75;80;90a
TOOLKIT := build/toolkit/nvidia/cu13
cuda-build: $(READY) $(TOOLKIT)/bin/nvcc
	$(call build,cuda,-DVARATTN_CPU=OFF -DVARATTN_CUDA=ON '-DCMAKE_CUDA_ARCHITECTURES=$(ARCHITECTURES)' \
		-DCMAKE_CUDA_COMPILER=$(abspath $(TOOLKIT)/bin/nvcc) -DCMAKE_CUDA_FLAGS=-L$(abspath $(TOOLKIT)/lib))
	$(if $(findstring 90a,$(ARCHITECTURES)),$(BIN)/python -m tools.compiled --built build/cuda)

$(TOOLKIT)/bin/nvcc: | $(READY)
	$(BIN)/pip install --quiet --target build/toolkit 'cuda-toolkit[nvcc,cccl]==13.0.*'

CPU_TESTS := tests/backends/test_cases.py tests/backends/cpu/test_kernel.py -k cpu

# The CPU kernel's tests under AddressSanitizer and UBSan. It needs GCC.
test-sanitized: $(READY)
	$(call build,sanitized,-DVARATTN_SANITIZE=ON -Dpybind11_DIR=$$($(BIN)/pybind11-config --cmakedir))
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(PYTEST) --capture=sys --cpu-module=$$(ls build/sanitized/_cpu.*.so) $(CPU_TESTS) \
		tests/backends/cpu/test_process.py tests/backends/test_promises.py

# The table of cases on Arm, and on an x86-64 with only SSE2. It needs qemu-user and a cross compiler.
# The kernel gets copies of the tensors in another process, so no test here can see a stray access.
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
test-emulated: $(READY)
	$(call build,arm,-DVARATTN_RUNNER=ON $(ARM))
	$(PYTEST) --cpu-runner='qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/_cpu' $(CPU_TESTS) \
		--deselect tests/backends/cpu/test_kernel.py::test_control_a_kernel_that_strays_is_caught
	$(call build,x86,-DVARATTN_RUNNER=ON)
	$(PYTEST) --cpu-runner='qemu-x86_64 -cpu Opteron_G1 build/x86/_cpu' tests/backends/test_cases.py -k cpu

# Real frameworks, each in its own environment under build/. It needs Python 3.12, and downloads
# several GB. FRAMEWORKS='axolotl ring' picks some.
test-frameworks: $(READY)
	$(BIN)/python -m tools.frameworks $(FRAMEWORKS)

# The recipes of docs/tasks.md on their real models. It downloads about 2 GB.
test-pretrained: $(READY)
	$(BIN)/pytest --pretrained tests/project/test_tasks.py $(PYTEST_ARGS)

# Compiles every row of the tile table for its card, plain and with all features on, and emulates
# the rows that the other tests leave out.
tiles-check: $(READY)
	$(BIN)/python -m tools.compiled --all
	$(PYTEST) -m every_tile

OLDEST := VENV=.venv-oldest PINS='torch==2.11.* torchvision==0.26.* triton==3.6.* transformers==5.17.*'

# The tests on the oldest versions that we support in full. Some in test_mixers.py, test_media.py and
# test_recipes.py fail there, as they need model types or behaviour of a later transformers.
test-oldest:
	$(MAKE) test $(OLDEST)

# transformers 5.6, laid over the usual environment. The tests left out need what that version lacks.
FLOOR_TESTS := $(foreach name,autopack batches check forms generation layer_calls masked_tokens torch_tools training whole_rows,tests/hf/test_$(name).py)
test-floor: $(READY)
	$(BIN)/python -m uv pip install --quiet --python $(BIN)/python --target build/floor --no-deps \
		'transformers==5.6.*' 'tokenizers<0.23' 'huggingface-hub<2' 'kernels<0.13' tomlkit httpx httpcore certifi
	PYTHONPATH=build/floor PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist -q --quick $(FLOOR_TESTS) \
		-k 'not (modernbert or mamba or paligemma or windows_images_and_holes or pickles or not_saved)' $(PYTEST_ARGS)

tiles-check-oldest:
	$(MAKE) tiles-check $(OLDEST)

# Installs nothing: it uses the local environment if there is one, and otherwise $(PYTHON)'s packages.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m tools.gpu_check \
		$(if $(OUT),--out '$(OUT)') $(if $(STEPS),--steps $(STEPS)) $(if $(REHEARSE),--rehearse)

clean:
	rm -rf .venv .venv-oldest build dist *.egg-info varattn/*.so

$(READY): pyproject.toml $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
