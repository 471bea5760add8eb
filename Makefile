# Every target but gpu-check sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
READY := $(VENV)/.ready
NATIVE := CMakeLists.txt setup.py _varattn_hook.py $(wildcard csrc/*.h csrc/cpu/*)

.PHONY: demo test lint cuda-build tiles-check test-oldest tiles-check-oldest gpu-check clean

demo: $(READY)
	$(BIN)/varattn compare

test: $(READY)
	$(PYTEST) -m 'not every_tile' $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compiles a sample of the CUDA kernels with nvcc, for profilers and as a check. Calls use NVRTC.
ARCHITECTURES ?= 75;80
cuda-build: $(READY)
	$(BIN)/cmake -S . -B build/cuda -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN)/ninja) \
		-DPython_EXECUTABLE=$(abspath $(BIN)/python) -DVARATTN_CPU=OFF -DVARATTN_CUDA=ON \
		'-DCMAKE_CUDA_ARCHITECTURES=$(ARCHITECTURES)'
	$(BIN)/cmake --build build/cuda

# Compiles every row of the tile table for its card, plain and with all features on, and emulates
# the rows that `make test` leaves out.
tiles-check: $(READY)
	$(BIN)/python -m bench.compiled --all
	$(PYTEST) -m every_tile

OLDEST := VENV=.venv-oldest PINS='torch==2.11.* triton==3.6.* transformers==5.17.*'

test-oldest:
	$(MAKE) test $(OLDEST)

tiles-check-oldest:
	$(MAKE) tiles-check $(OLDEST)

# Installs nothing: it uses the local environment if there is one, and otherwise $(PYTHON)'s packages.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m bench.gpu_check \
		$(if $(OUT),--out '$(OUT)') $(if $(REHEARSE),--rehearse)

clean:
	rm -rf .venv .venv-oldest build dist *.egg-info varattn/*.so

$(READY): pyproject.toml $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
